package models

import (
	"context"
	"runtime"

	mc "github.com/meshcast/meshcast"
)

// turns bounds how many calls compute at once, and so the memory of a busy server.
// Each uses all the threads that are free.
var turns = make(chan struct{}, max(runtime.GOMAXPROCS(0)/2, 1))

// compute runs work when it has a turn, in a scope that ends with it or with the context.
func compute(ctx context.Context, work func(s *mc.Scope)) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case turns <- struct{}{}:
		defer func() { <-turns }()
	case <-ctx.Done():
		return ctx.Err()
	}
	s := mc.NewScope(mc.NoGrad(), mc.WithContext(ctx))
	defer s.Close()
	return mc.Try(func() { work(s) })
}
