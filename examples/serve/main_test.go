package main

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/internal/testkit/tinymodel"
	"github.com/meshcast/meshcast/models"
)

var requests = flag.Int("requests", 800, "how many the eight clients send in all")

func start(t *testing.T) (url string, encoder *models.Encoder, decoder *models.Decoder) {
	encoder = must(models.LoadEncoder(tinymodel.In(t.TempDir(), "bert", nil), models.Options{}))
	decoder = must(models.LoadDecoder(tinymodel.In(t.TempDir(), "llama", nil), models.Options{}))
	routes := http.NewServeMux()
	routes.Handle("/embed", embed(encoder))
	routes.Handle("/generate", generate(decoder))
	server := httptest.NewServer(routes)
	t.Cleanup(server.Close)
	return server.URL, encoder, decoder
}

var client = &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 8}}

// post reads at most some bytes of the answer, and then hangs up.
func post(t *testing.T, url string, body io.Reader, most int64) (status int, answer string) {
	response, err := client.Post(url, "application/json", body)
	if !assert.NoError(t, err) {
		return 0, ""
	}
	defer func() { _ = response.Body.Close() }()
	text, err := io.ReadAll(io.LimitReader(response.Body, most))
	assert.NoError(t, err)
	return response.StatusCode, string(text)
}

func TestEightClientsGetTheirOwnAnswersInFlatMemory(t *testing.T) {
	url, encoder, decoder := start(t)
	const clients, kinds = 8, 20
	var texts, written [kinds]string
	var vectors [kinds][]float32
	for i := range texts {
		texts[i] = strings.Repeat("ab", i) + "c"
		vectors[i] = must(encoder.Embed(t.Context(), texts[i:i+1]))[0]
		for piece, err := range decoder.Generate(t.Context(), texts[i], models.GenerateOptions{MaxNewTokens: 4}) {
			written[i] += must(piece, err)
		}
	}
	send := func(number int) {
		i := number / 10 % kinds
		if number%10 < 8 {
			_, answer := post(t, url+"/embed", strings.NewReader(fmt.Sprintf(`{"texts": [%q]}`, texts[i])), 1<<20)
			var got struct{ Embeddings [1][]float32 }
			assert.NoError(t, json.Unmarshal([]byte(answer), &got))
			assert.InDeltaSlice(t, vectors[i], got.Embeddings[0], 1e-5)
		} else if number%10 == 8 {
			_, answer := post(t, url+"/generate", strings.NewReader(fmt.Sprintf(`{"prompt": %q, "max_new_tokens": 4}`, texts[i])), 1<<20)
			assert.Equal(t, written[i], answer)
		} else {
			post(t, url+"/generate", strings.NewReader(`{"prompt": "abandoned", "max_new_tokens": 80}`), 1)
		}
	}
	var live [4]float64
	for quarter := range live {
		var all sync.WaitGroup
		for first := range clients {
			all.Go(func() {
				for number := first; number < *requests/len(live); number += clients {
					send(number)
				}
			})
		}
		all.Wait()
		live[quarter] = float64(testkit.LiveHeap()) / (1 << 20)
	}
	t.Logf("MiB after each quarter of %d requests: %.1f", *requests, live)
	require.Less(t, live[3], live[0]+2)
}

// endless would keep a server that read it all for ever.
type endless struct{}

func (endless) Read(p []byte) (int, error) { return copy(p, strings.Repeat(" ", len(p))), nil }

func TestBadRequestsAreRefused(t *testing.T) {
	url, _, _ := start(t)
	for _, c := range []struct {
		path, body string
		status     int
	}{
		{"/embed", `{"texts": "a"}`, http.StatusBadRequest},
		{"/embed", `{"texts": [` + strings.Repeat(`"a",`, maxTexts) + `"a"]}`, http.StatusRequestEntityTooLarge},
		{"/embed", `{"text": ["a"]}`, http.StatusBadRequest},
		{"/embed", `{"texts": ["a"]} {}`, http.StatusBadRequest},
		{"/generate", `{"prompt": "a", "max_new_tokens": 1, "top_p": 0.5}`, http.StatusBadRequest},
		{"/generate", `{"prompt": ""}`, http.StatusBadRequest},
		{"/generate", `{"prompt": "a", "max_new_tokens": 1000}`, http.StatusBadRequest},
		{"/generate", `{"prompt": "a", "max_new_tokens": 1, "temperature": -1}`, http.StatusBadRequest},
	} {
		status, answer := post(t, url+c.path, strings.NewReader(c.body), 1<<20)
		require.Equal(t, c.status, status, answer)
	}
	for _, length := range []int64{-1, maxBytes + 1} {
		request, answer := httptest.NewRequest(http.MethodPost, "/embed", endless{}), httptest.NewRecorder()
		request.ContentLength = length
		embed(nil)(answer, request)
		require.Equal(t, http.StatusRequestEntityTooLarge, answer.Code)
	}
}

// deaf is a client that reads nothing, until it is let go.
type deaf struct {
	*httptest.ResponseRecorder
	deadline time.Time
	stuck    chan<- time.Time
	letGo    <-chan struct{}
}

func (d *deaf) SetWriteDeadline(deadline time.Time) error { //nolint:unparam // http.ResponseController looks for this signature.
	d.deadline = deadline
	return nil
}

func (d *deaf) Write([]byte) (int, error) {
	d.stuck <- d.deadline
	<-d.letGo
	return 0, os.ErrDeadlineExceeded
}

func TestClientsThatDoNotReadHoldOnlySomeStreamsForSomeTime(t *testing.T) {
	_, _, decoder := start(t)
	handler, stuck, letGo := generate(decoder), make(chan time.Time), make(chan struct{})
	ask := func(ctx context.Context, w http.ResponseWriter) {
		handler(w, httptest.NewRequestWithContext(ctx, http.MethodPost, "/", strings.NewReader(`{"prompt": "a", "max_new_tokens": 9}`)))
	}
	var all sync.WaitGroup
	for range maxStreams {
		all.Go(func() { ask(t.Context(), &deaf{ResponseRecorder: httptest.NewRecorder(), stuck: stuck, letGo: letGo}) })
		require.False(t, (<-stuck).IsZero())
	}
	brief, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	waiting, later := httptest.NewRecorder(), httptest.NewRecorder()
	ask(brief, waiting)
	require.Contains(t, waiting.Body.String(), "deadline")
	close(letGo)
	all.Wait()
	ask(t.Context(), later)
	require.NotEmpty(t, later.Body.String())
}

func TestTheProgramIsShort(t *testing.T) {
	require.Less(t, strings.Count(string(must(os.ReadFile("main.go"))), "\n"), 150)
}
