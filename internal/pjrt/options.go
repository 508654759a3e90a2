package pjrt

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"
)

// CompileOptions encodes XLA's CompileOptionsProto for one device, with XLA flags that are bools or strings.
// A plugin aborts the process on options without the numbers of replicas and partitions.
func CompileOptions(flags map[string]any) []byte {
	const (
		buildOptions, flagOverrides         = 3, 7
		deviceOrdinal, replicas, partitions = 1, 4, 5
		mapKey, mapValue                    = 1, 2
		stringOverride, boolOverride        = 1, 2
		anyDevice                           = math.MaxUint64
	)
	options := bytesField(buildOptions, numberField(deviceOrdinal, anyDevice), numberField(replicas, 1), numberField(partitions, 1))
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		value := numberField(boolOverride, 0)
		if text, ok := flags[name].(string); ok {
			value = bytesField(stringOverride, []byte(text))
		} else if flags[name] == true {
			value = numberField(boolOverride, 1)
		}
		options = append(options, bytesField(flagOverrides, bytesField(mapKey, []byte(name)), bytesField(mapValue, value))...)
	}
	return options
}

func numberField(field byte, value uint64) []byte {
	return binary.AppendUvarint([]byte{field << 3}, value)
}

func bytesField(field byte, parts ...[]byte) []byte {
	content := slices.Concat(parts...)
	return append(binary.AppendUvarint([]byte{field<<3 | 2}, uint64(len(content))), content...)
}
