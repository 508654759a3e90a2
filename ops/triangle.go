package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// everyDiagonal is further from the main diagonal than any element.
const everyDiagonal = tensor.MaxElements

var diagonalParam = param("k", bridge.KindInt).Or(0).Keyword()

func init() {
	triangle("tril", "above", func(k int) (int, int) { return -everyDiagonal, k })
	triangle("triu", "below", func(k int) (int, int) { return k, everyDiagonal })
	register(&record{
		Name: "band", Doc: "Returns x with zeros where the column less the row is outside the range from low to high.",
		Params: params{
			xParam, param("rows", bridge.KindInt), param("columns", bridge.KindInt),
			param("low", bridge.KindInt), param("high", bridge.KindInt),
		},
		Samples: samples{{reals(5, 2, 7), 2, 0, -1, 1}},
		Define: func(d *def) {
			defineBand(d, d.Axis("rows", d.In(0).NDim()), d.Axis("columns", d.In(0).NDim()),
				d.Int("low"), d.Int("high"))
		},
	})
}

func triangle(name, side string, diagonals func(k int) (low, high int)) {
	register(&record{
		Name: name, Go: goName(name), Python: mainAndMethod,
		Doc: "Returns x with zeros " + side +
			" diagonal k of its last two axes. A positive k is above the main diagonal.",
		Params: params{xParam, diagonalParam}, Samples: samples{{reals(5, 7)}, {reals(2, 5, 2), -1}},
		Define: func(d *def) {
			requireDims(d, 0, 2)
			low, high := diagonals(d.Int("k"))
			defineBand(d, d.In(0).NDim()-2, d.In(0).NDim()-1, low, high)
		},
	})
}

func clamp(n, low, high int) int { return min(max(n, low), high) }

func defineBand(d *def, rows, columns, low, high int) {
	x, axes := d.In(0), sequence(d.In(0).NDim())
	low, high = clamp(low, -everyDiagonal, everyDiagonal), clamp(high, -everyDiagonal, everyDiagonal)
	d.Out(x.DType, x.Shape)
	d.Labels([][]int{axes}, axes)
	d.Linear(0)
	onlyCopies(d)
	d.Kernel(func(l *local) {
		in, corner := l.In[0], l.OutBox(0).Corner
		out, width := l.Zeros(in.DType(), in.Shape()), in.Shape()[columns]
		l.Out[0] = out
		if in.Size() == 0 {
			return
		}
		l.ForRange(in.Shape()[rows], in.Size()/in.Shape()[rows], func(start, stop int) {
			s := l.Fork()
			defer s.Close()
			for row := start; row < stop; row++ {
				diagonal := corner[rows] + row - corner[columns]
				first, end := clamp(diagonal+low, 0, width), clamp(diagonal+high+1, 0, width)
				kept := func(t tensor.Dense) tensor.Dense {
					return t.Slice(rows, row, 1, 1).Slice(columns, first, end-first, 1)
				}
				if first < end {
					s.Copy(kept(out), kept(in))
				}
			}
		})
	})
	form.SetOne(d, func(l form.Local) *node {
		box := l.OutBox(0)
		diagonal := prim.Positions(box.Shape(), columns).Sub(prim.Positions(box.Shape(), rows)).
			Add(box.Corner[columns] - box.Corner[rows])
		return prim.Where(diagonal.Ge(low).And(diagonal.Le(high)), l.Node(0), 0)
	})
	d.Grad(0, 0, func(c *call) *handle { return op.Band(c, c.Grad, rows, columns, low, high) })
}
