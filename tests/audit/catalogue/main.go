// Catalogue prints the op records and their samples as JSON, for the audit in Python.
package main

import (
	"cmp"
	"encoding/json"
	"log"
	"os"
	"strconv"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/sample"
	_ "github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

type object = map[string]any

func main() {
	var records []object
	for _, op := range autograd.Ops() {
		params, samples := []object{}, []object{}
		for _, p := range op.Params {
			params = append(params, object{"Name": p.Name, "KeywordOnly": p.KeywordOnly})
		}
		for _, c := range sample.Cases(op) {
			if len(c.Samples()) > 0 {
				samples = append(samples, describe(c))
			}
		}
		records = append(records, object{
			"Name": op.Name, "Called": cmp.Or(op.Called, op.Name), "Python": op.Python,
			"Params": params, "Samples": samples, "Indexes": sample.Indexes(op),
		})
	}
	if err := json.NewEncoder(os.Stdout).Encode(records); err != nil {
		log.Fatal(err)
	}
}

func describe(c sample.Case) object {
	inputs, labels := c.Inputs(autograd.Default), c.Labels()
	var tensors []object
	for i, t := range inputs {
		values := append([]float64{}, tensor.ToSlice[float64](autograd.Default.Read("", t))...)
		tensors = append(tensors, object{
			"Label": labels[i], "DType": t.Spec().DType.String(),
			"Shape": append([]int{}, t.Spec().Shape...), "Values": values,
		})
	}
	return object{"Tensors": tensors, "Args": encodeAll(c.Args(inputs))}
}

func encodeAll(args []bridge.Arg) []any {
	all := []any{}
	for _, a := range args {
		all = append(all, encode(a))
	}
	return all
}

func encode(a bridge.Arg) any {
	switch value := a.Object.(type) {
	case nil:
		return encodeScalar(a.Scalar)
	case bridge.Tensor:
		return object{"tensor": nil}
	case bridge.List:
		return encodeAll(value)
	case bridge.Slice:
		return object{"slice": encodeAll(value[:])}
	case bridge.Ellipsis:
		return object{"ellipsis": nil}
	case tensor.DType:
		return object{"dtype": value.String()}
	case string:
		return value
	}
	log.Fatalf("the audit cannot pass %v to Python", a)
	return nil
}

func encodeScalar(s tensor.Scalar) any {
	switch dtype := s.DType(); {
	case dtype == 0:
		return nil
	case dtype == tensor.Bool:
		return s.Bits() != 0
	case dtype.IsFloat():
		return object{"float": strconv.FormatFloat(s.Float(), 'g', -1, 64)}
	default:
		return json.Number(s.String())
	}
}
