// Package mpi loads an MPI library at run time, without cgo, and binds the few
// calls that meshcast makes. It knows MPICH's ABI, Open MPI's and the standard one of MPI 5.
package mpi

import (
	"fmt"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// Type is an element type that MPI can reduce. MPI has no portable 16-bit float.
type Type int

// The element types.
const (
	Byte Type = iota
	Int32
	Int64
	Float32
	Float64
	types
)

// Size returns the bytes in one element.
func (t Type) Size() int { return [types]int{1, 4, 8, 4, 8}[t] }

// abi has the constants that differ between libraries.
type abi struct {
	name                             string
	world, self, errorsReturn, sum   uintptr
	types                            [types]uintptr
	inPlace, statusIgnore            uintptr
	threadSerialized, threadMultiple int32
}

var mpichABI = abi{
	name: "MPICH", world: 0x44000000, self: 0x44000001, errorsReturn: 0x54000001, sum: 0x58000003,
	types:   [types]uintptr{0x4c00010d, 0x4c000439, 0x4c00083a, 0x4c00040a, 0x4c00080b},
	inPlace: ^uintptr(0), statusIgnore: 1, threadSerialized: 2, threadMultiple: 3,
}

var standardABI = abi{
	name: "MPI 5", world: 0x101, self: 0x102, errorsReturn: 0x143, sum: 0x21,
	types:   [types]uintptr{0x247, 0x250, 0x258, 0x210, 0x214},
	inPlace: 1, statusIgnore: 0, threadSerialized: 2048, threadMultiple: 4096,
}

// openMPIABI reads the handles, which are the addresses of the library's objects.
func openMPIABI(handle uintptr) abi {
	object := func(name string) uintptr { return clib.Symbol(handle, "ompi_mpi_"+name) }
	return abi{
		name: "Open MPI", world: object("comm_world"), self: object("comm_self"),
		errorsReturn: object("errors_return"), sum: object("op_sum"),
		types: [types]uintptr{
			object("byte"), object("int32_t"), object("int64_t"), object("float"), object("double"),
		},
		inPlace: 1, statusIgnore: 0, threadSerialized: 2, threadMultiple: 3,
	}
}

// Library is a loaded MPI library.
type Library struct {
	abi
	// Path is what it was loaded as, and Version the first line of what it says of itself.
	Path, Version string
	// OnFailure, if set, hears of each error before it is raised.
	OnFailure func(reason string)
	// calls goes up as each call starts, and again as it ends.
	calls atomic.Uint64
	// private is the communicator that Start makes.
	private   uintptr
	functions map[string]uintptr
	finalize  chan chan struct{}
}

var functionNames = strings.Fields(`Get_library_version Init_thread Initialized Query_thread Finalize Finalized Abort Error_string
	Comm_idup Comm_rank Comm_size Comm_set_errhandler Comm_group Group_incl Group_free Comm_create_group
	Isend Irecv Test Ibcast Iallreduce Iallgatherv Ireduce_scatter Ialltoallv`)

// Open loads a library and works out its ABI.
func Open(path string) (*Library, error) {
	defer keepSignalHandlers()()
	// Open MPI's plug-ins look up the library's symbols, so they must be global.
	handle, err := clib.Load(path, true)
	if err != nil {
		return nil, err
	}
	l := &Library{Path: path, functions: map[string]uintptr{}}
	for _, name := range functionNames {
		l.functions[name] = clib.Symbol(handle, "MPI_"+name)
		if l.functions[name] == 0 {
			return nil, fmt.Errorf("%s has no MPI_%s, so it is not a library for MPI 3 or later", path, name)
		}
	}
	text, length := make([]byte, 8192), new(int32)
	clib.Call(l.functions["Get_library_version"], uintptr(unsafe.Pointer(&text[0])), uintptr(unsafe.Pointer(length)))
	version, _, _ := strings.Cut(string(text), "\x00")
	line, _, _ := strings.Cut(version, "\n")
	line, _, _ = strings.Cut(line, ",")
	l.Version = strings.Join(strings.Fields(line), " ")
	switch {
	case hasStandardABI(handle):
		l.abi = standardABI
	case clib.Symbol(handle, "ompi_mpi_comm_world") != 0:
		l.abi = openMPIABI(handle)
	case strings.Contains(version, "MPICH") || strings.Contains(version, "MVAPICH") ||
		strings.Contains(version, "Intel"):
		l.abi = mpichABI
	default:
		return nil, fmt.Errorf("%s is %q, which has neither MPICH's ABI, Open MPI's nor that of MPI 5", path, l.Version)
	}
	return l, nil
}

// hasStandardABI asks the library. One with an ABI of its own answers -1, or lacks the call.
func hasStandardABI(handle uintptr) bool {
	major, minor := new(int32), new(int32)
	if function := clib.Symbol(handle, "MPI_Abi_get_version"); function != 0 {
		clib.Call(function, uintptr(unsafe.Pointer(major)), uintptr(unsafe.Pointer(minor)))
	}
	return *major == 1
}

// ABI names the library's binary interface.
func (l *Library) ABI() string { return l.name }
