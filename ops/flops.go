package ops

import "github.com/meshcast/meshcast/tensor"

// These state the FLOPs of ops for which one an element is wrong. A function such as exp counts as one operation.

// onlyCopies is for an op that moves, makes or selects elements, and computes nothing from them.
func onlyCopies(d *def) { tape.SetFLOPs(d, 0) }

// flopsPerElement counts some operations for each element of an operand.
func flopsPerElement(d *def, operand, count int) {
	tape.SetFLOPs(d, float64(count)*float64(d.In(operand).Shape.Size()))
}

// costsProduct states the work and the FLOPs of results that each sum inner products.
// The count, 2mnk, has room for a bias.
func costsProduct(d *def, results, inner int) {
	d.Work(productWork(results, inner))
	tape.SetFLOPs(d, 2*float64(results)*float64(inner))
}

// A multiply-add in a matrix product costs a fraction of what an element of other ops does.
func productWork(rowsTimesColumns, inner int) int {
	return int(min(float64(rowsTimesColumns)*float64(inner/16+1), tensor.MaxElements))
}

// countProducts states an attention's FLOPs: those of some products as wide as a key, and some as wide as a value.
// A causal one counts only the keys that each query sees, which is about half. Masks and the softmax are left out.
func (a attention) countProducts(d *def, scores tensor.Shape, ofKeyWidth, ofValueWidth int) {
	last := len(scores) - 1
	tape.SetFLOPs(d, a.flops(scores, ofKeyWidth*d.In(1).Shape[last]+ofValueWidth*d.In(2).Shape[last]))
}

// flops counts so many multiply-adds for each score that is seen.
func (a attention) flops(scores tensor.Shape, width int) float64 {
	lead, queries, keys := lastTwo(scores)
	pairs := float64(queries) * float64(keys)
	if a.causal {
		diagonal := float64(min(queries, keys))
		pairs = diagonal*(diagonal+1)/2 + (float64(queries)-diagonal)*float64(keys)
	}
	return 2 * float64(lead.Size()) * pairs * float64(width)
}
