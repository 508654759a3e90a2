package goapi

import mc "github.com/meshcast/meshcast"

func init() {
	add(entry{family: plainFunctions, covers: "Full ResultType", tensors: shapes{{}}, call: func(t tensors) tensors {
		return tensors{mc.Full([]int{5, 7}, t[0], mc.WithDType(mc.ResultType(t[0], mc.Float32)))}
	}})
}
