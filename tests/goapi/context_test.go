package goapi

import (
	"context"
	"errors"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestNothingStartsOnceAContextIsDone(t *testing.T) {
	w := mc.Ones([]int{2, 2}).RequireGrad()
	optimizer := mc.NewOptimizer(mc.SGD, []*mc.Tensor{w}, mc.SGD.Defaults())
	compiled := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{in[0].MatMul(w)} })
	ctx, cancel := context.WithCancelCause(t.Context())
	scope := mc.NewScope(mc.WithContext(ctx))
	defer scope.Close()
	x := mc.Ones([]int{2, 2}).In(scope)
	loss := x.MatMul(w).Sum()
	loss.Backward(mc.RetainGraph())
	compiled.Call(x)
	nested, ownContext := x.In(scope.Nest(mc.NoGrad())), x.In(scope.Nest(mc.WithContext(t.Context())))
	reason := errors.New("the client left")
	cancel(reason)
	for name, call := range map[string]func(){
		"op": func() { x.Add(1) }, "write": func() { x.AddInPlace(1) }, "backward": func() { loss.Backward() },
		"nested": func() { nested.Add(1) }, "nested with a context": func() { ownContext.Add(1) },
		"compiled": func() { compiled.Call(x) }, "step": func() { optimizer.Step(mc.WithContext(ctx)) },
	} {
		err := mc.Try(call)
		for _, want := range []error{context.Canceled, reason, mc.ErrInterrupted} {
			assert.ErrorIs(t, err, want, name)
		}
	}
	assert.Equal(t, []float32{1, 1, 1, 1}, mc.Values[float32](x))
	assert.Equal(t, []float32{1, 1, 1, 1}, mc.Values[float32](w))
	assert.Equal(t, []float32{2, 2, 2, 2}, mc.Values[float32](w.Grad()))
	assert.Equal(t, []float32{2, 2, 2, 2}, mc.Values[float32](compiled.Call(mc.Ones([]int{2, 2}))[0]))
}

// The product would take minutes, and no op follows it, so only its kernel can have noticed.
func TestAContextStopsAKernel(t *testing.T) {
	row := mc.Ones([]int{1, 1 << 22})
	a := row.BroadcastTo(2048, 1<<22)
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	scope := mc.NewScope(mc.WithContext(ctx))
	defer scope.Close()
	b := row.Reshape(-1, 1).BroadcastTo(1<<22, 2048)
	require.ErrorIs(t, mc.Try(func() { a.In(scope).MatMul(b) }), context.DeadlineExceeded)
}

// subscribed counts the functions that wait for it.
type subscribed struct {
	context.Context
	done    chan struct{}
	waiting atomic.Int64
}

func (s *subscribed) Done() <-chan struct{} { return s.done }

func (s *subscribed) AfterFunc(f func()) (stop func() bool) {
	s.waiting.Add(1)
	timer := time.AfterFunc(time.Hour, f)
	return func() bool {
		s.waiting.Add(-1)
		return timer.Stop()
	}
}

func TestALongLivedContextLetsGoOfItsScopes(t *testing.T) {
	ctx := &subscribed{Context: context.Background(), done: make(chan struct{})}
	kept := mc.NewScope(mc.WithContext(ctx))
	for range 100 {
		mc.Scalar(1).In(mc.NewScope(mc.WithContext(ctx))).Add(1)
	}
	require.Eventually(t, func() bool {
		runtime.GC()
		return ctx.waiting.Load() == 1
	}, time.Minute, time.Millisecond)
	kept.Close()
}
