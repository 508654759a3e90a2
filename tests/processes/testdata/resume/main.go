// Resume loads the checkpoint in a folder, takes two steps and saves it again. test_checkpoint_jobs.py has its twin.
package main

import (
	"fmt"
	"log"
	"os"

	mc "github.com/meshcast/meshcast"
)

type model struct{ Up, Down *mc.Linear }

type progress struct {
	Step   int
	Losses []float64
}

func main() { mc.Main(func() { resume(os.Args[1]) }) }

func resume(folder string) {
	m, p := &model{mc.NewLinear(4, 6, true), mc.NewLinear(6, 1, true)}, &progress{}
	optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(m), mc.AdamW.Defaults())
	optimizer.Shard(mc.NewShardingStage(1, mc.NewMesh([]int{2}, "dp"), "dp"))
	state := mc.State{"model": m, "optimizer": optimizer, "progress": p}
	check(mc.LoadState(state, folder))
	for range 2 {
		optimizer.ZeroGrad()
		loss := m.Down.Forward(m.Up.Forward(mc.Randn([]int{5, 4})).Tanh()).Square().Mean()
		loss.Backward()
		optimizer.Step()
		p.Step, p.Losses = p.Step+1, append(p.Losses, loss.Item())
	}
	check(mc.SaveState(state, folder))
	fmt.Println(p.Step)
}

func check(err error) {
	if err != nil {
		log.Print(err)
		mc.Exit(1)
	}
}
