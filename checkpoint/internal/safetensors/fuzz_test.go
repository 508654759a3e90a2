package safetensors

import (
	"bytes"
	"encoding/binary"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
)

func fileOf(header, data string) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header+data...)
}

var liars = [][]byte{
	binary.LittleEndian.AppendUint64(nil, maxHeaderBytes),
	binary.LittleEndian.AppendUint64(nil, 1<<63),
	fileOf(`{"a":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}`, ""),
	fileOf(`{"a":{"dtype":"F64","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, ""),
	fileOf(`{"a":{"dtype":"F64","shape":[576460752303423488,4],"data_offsets":[0,0]}}`, ""),
	fileOf(`{"a":{"dtype":"U8","shape":[-1],"data_offsets":[1,0]}}`, "x"),
	fileOf(`{"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},"b":{"dtype":"U8","shape":[1],"data_offsets":[1,2]}}`, "xy"),
}

func TestALyingHeaderIsRefusedWithoutAllocating(t *testing.T) {
	for _, file := range liars {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := Read(bytes.NewReader(file), len(file))
		runtime.ReadMemStats(&after)
		require.Error(t, err, "%q", file)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20), "%q", file)
	}
}

// requireSound checks that an accepted file's tensors tile its data, and that its header can be written again.
func requireSound(t *testing.T, file []byte) {
	h, err := Read(bytes.NewReader(file), len(file))
	if err != nil {
		return
	}
	end := len(h.Raw)
	for _, e := range h.Entries {
		size := float64(e.DType.Size())
		for _, length := range e.Shape {
			size *= float64(length)
		}
		require.Equal(t, end, e.Offset)
		require.Equal(t, size, float64(e.Bytes()), "the size overflows")
		end += e.Bytes()
	}
	require.Len(t, file, end)

	laid, err := Lay(h.Entries, h.Metadata)
	require.NoError(t, err)
	again, err := Read(bytes.NewReader(append(laid.Raw, file[len(h.Raw):]...)), laid.FileBytes)
	require.NoError(t, err)
	require.ElementsMatch(t, laid.Entries, again.Entries)
	require.Equal(t, h.Metadata, again.Metadata)
}

// FuzzRead also tries its input as a header with the right length before it, which a mutation seldom keeps.
func FuzzRead(f *testing.F) {
	for _, file := range liars {
		f.Add(file[lengthBytes:], uint8(2))
		f.Add(file, uint8(0))
	}
	f.Add([]byte(`{}`), uint8(0))
	f.Add([]byte(`{"__metadata__":{"a":"é"},"a":{"dtype":"BOOL","shape":[1],"data_offsets":[0,1]},"b":{"dtype":"BF16","shape":[2,3],"data_offsets":[1,13]}} `), uint8(13))
	f.Add([]byte(`{"":{"dtype":"F32","shape":[],"data_offsets":[0,4]},"e":{"dtype":"I64","shape":[0,3],"data_offsets":[4,4]}}`), uint8(4))
	f.Add([]byte("version https://git-lfs.github.com/spec/v1\n"), uint8(0))
	f.Add([]byte("\x80\x04\x95"), uint8(0))
	f.Fuzz(func(t *testing.T, text []byte, dataBytes uint8) {
		requireSound(t, text)
		requireSound(t, fileOf(string(text), string(make([]byte, dataBytes))))
	})
}
