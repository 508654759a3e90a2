package goapi

import mc "github.com/meshcast/meshcast"

func gradientsOf(leaves ...*mc.Tensor) (grads tensors) {
	for _, leaf := range leaves {
		expect(layoutOf(leaf.Grad()) == layoutOf(leaf), "a gradient is not placed as its leaf is")
		grads = append(grads, leaf.Grad())
	}
	return grads
}

func productGradient(grads, inputs tensors) tensors {
	return tensors{grads[0].MatMul(inputs[1].T()), inputs[0].T().MatMul(grads[0])}
}

func init() {
	add(entry{family: assignment, covers: "Tensor.SetGrad Tensor.Grad", tensors: twoMatrices, follows: []int{0},
		call: func(t tensors) tensors {
			t[0].SetGrad(t[1])
			return gradientsOf(t[0])
		}})
	add(entry{family: backward, covers: "Tensor.RequireGrad Tensor.SetRequiresGrad Tensor.RequiresGrad Tensor.ZeroGrad", tensors: matrix,
		call: func(t tensors) tensors {
			leaf := t[0].Detach().RequireGrad()
			leaf.Sum().Backward()
			leaf.ZeroGrad()
			leaf.Square().Sum().Backward()
			return gradientsOf(leaf)
		}})
	add(entry{family: backward, covers: "Tensor.Backward Seeds", tensors: twoMatrices, follows: []int{0},
		call: func(t tensors) tensors {
			t[0].Tanh().Backward(mc.Seeds(t[1]))
			return gradientsOf(t[0])
		}})
	add(entry{family: backward, covers: "Grad", tensors: twoMatrices, follows: []int{0},
		call: func(t tensors) tensors {
			return mc.Grad(tensors{t[0].Tanh()}, t[:1], mc.Seeds(t[1]), mc.CreateGraph())
		}})
	add(entry{family: insideBackward, covers: "Tensor.Backward", tensors: matrixAndVector, follows: []int{0, 1},
		call: func(t tensors) tensors {
			t[1].Square().Sum().Backward()
			t[0].Maximum(t[1]).Max(mc.WithAxis(0)).Mul(t[1]).Mean().Backward()
			return gradientsOf(t...)
		}})
	add(entry{family: insideBackward, covers: "Grad", tensors: matrixAndVector, follows: []int{0, 1},
		call: func(t tensors) tensors {
			first := mc.Grad(tensors{t[0].MatMul(t[1]).Tanh().Sum()}, t, mc.CreateGraph())
			return mc.Grad(tensors{first[0].Square().Sum(), first[1].Square().Sum()}, t, mc.CreateGraph())
		}})
	add(entry{family: callbacks, covers: "Tensor.RegisterHook", tensors: twoMatrices, follows: []int{0},
		call: func(t tensors) tensors {
			defer t[0].RegisterHook(func(*mc.Tensor) *mc.Tensor { return t[1].Detach() })()
			t[0].Sin().Sum().Backward()
			return gradientsOf(t[0])
		}})

	factors, kernel := shapes{{5, 7}, {7, 5}}, func(t tensors) tensors { return tensors{t[0].MatMul(t[1])} }
	product := mc.Function{Name: "product", Backward: productGradient, Forward: func(t tensors) (tensors, tensors) { return kernel(t), t }}
	add(entry{family: callbacks, covers: "Function.Apply", tensors: factors, conversions: []string{"product inputs[0]", "product inputs[1]"},
		call: func(t tensors) tensors { return product.Apply(t...) }})

	plain := mc.CustomOpDef{Name: "product", Inputs: []string{"x", "w"}, Kernel: kernel, Backward: productGradient}
	ruled := plain
	ruled.Signature, ruled.Split, ruled.Summed = "ik,kj->ij", "ij", "k"
	for _, def := range []mc.CustomOpDef{plain, ruled} {
		op := mc.NewCustomOp(def)
		add(entry{family: customOps, covers: "CustomOp.Call CustomOp.CallAll", tensors: factors, conversions: []string{"product x", "product w"},
			call: func(t tensors) tensors { return tensors{op.Call(t...)} }})
	}
	add(entry{family: customOps, covers: "CheckOp", tensors: shapes{{2, 2}, {2, 1}}, apart: true, call: func(t tensors) tensors {
		err := mc.CheckOp(mc.NewCustomOp(ruled).CallAll, t...)
		expect(err == nil, "%v", err)
		return nil
	}})
}
