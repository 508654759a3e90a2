package pjrt

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"unsafe"
)

// CompileOptions encodes XLA's CompileOptionsProto, with XLA flags that are bools, ints or strings.
// Replicas has the ids of the devices that run a collective. With none, the program may run on any one device.
// A plugin aborts the process on options without the numbers of replicas and partitions.
func CompileOptions(flags map[string]any, replicas []int) []byte {
	const (
		buildOptions, portable, flagOverrides                 = 3, 4, 7
		deviceOrdinal, replicaCount, partitionCount, assigned = 1, 4, 5, 9
		anyDevice                                             = math.MaxUint64
	)
	build := slices.Concat(numberField(deviceOrdinal, anyDevice),
		numberField(replicaCount, uint64(max(len(replicas), 1))), numberField(partitionCount, 1))
	options := slices.Concat(bytesField(buildOptions, build), numberField(portable, 1))
	if replicas != nil {
		options = bytesField(buildOptions, build, bytesField(assigned, assignment(replicas)))
	}
	for _, name := range slices.Sorted(maps.Keys(flags)) {
		const mapKey, mapValue = 1, 2
		entry := slices.Concat(bytesField(mapKey, []byte(name)), bytesField(mapValue, override(flags[name])))
		options = append(options, bytesField(flagOverrides, entry)...)
	}
	return options
}

// assignment encodes a DeviceAssignmentProto.
func assignment(replicas []int) []byte {
	const replicaCount, computationCount, computation, ids = 1, 2, 3, 1
	var packed []byte
	for _, id := range replicas {
		packed = binary.AppendUvarint(packed, uint64(id))
	}
	return slices.Concat(numberField(replicaCount, uint64(len(replicas))), numberField(computationCount, 1),
		bytesField(computation, bytesField(ids, packed)))
}

// override encodes an OptionOverrideProto.
func override(flag any) []byte {
	const stringField, boolField, intField = 1, 2, 3
	switch value := flag.(type) {
	case string:
		return bytesField(stringField, []byte(value))
	case int:
		return numberField(intField, uint64(value))
	default:
		return numberField(boolField, uint64(word(value.(bool))))
	}
}

func word(on bool) uintptr {
	if on {
		return 1
	}
	return 0
}

func numberField(field byte, value uint64) []byte {
	return binary.AppendUvarint([]byte{field << 3}, value)
}

func bytesField(field byte, parts ...[]byte) []byte {
	content := slices.Concat(parts...)
	return append(binary.AppendUvarint([]byte{field<<3 | 2}, uint64(len(content))), content...)
}

// namedValue is PJRT_NamedValue.
type namedValue struct {
	size, _, name, nameSize, kind, value, valueSize uintptr
}

// named returns a list of options that are strings, ints, lists of ints or bools, and its length.
func (l *lender) named(options map[string]any) (list, count uintptr) {
	const kindString, kindInt, kindInts, kindBool = 0, 1, 2, 4
	var all []namedValue
	for name, option := range options {
		v := namedValue{size: unsafe.Sizeof(namedValue{}), name: lend(l, []byte(name)), nameSize: uintptr(len(name))}
		switch value := option.(type) {
		case string:
			v.kind, v.value, v.valueSize = kindString, lend(l, []byte(value)), uintptr(len(value))
		case int:
			v.kind, v.value, v.valueSize = kindInt, uintptr(value), 1
		case []int:
			v.kind, v.value, v.valueSize = kindInts, lend(l, value), uintptr(len(value))
		default:
			v.kind, v.value, v.valueSize = kindBool, word(value.(bool)), 1
		}
		all = append(all, v)
	}
	return lend(l, all), uintptr(len(all))
}
