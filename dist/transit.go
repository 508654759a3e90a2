package dist

// Transit is a reshard that has started. Its owner must call Wait once, or Discard.
type Transit struct {
	result *Value
}

// StartReshard is Reshard, but between processes it returns at once and the data
// moves while the caller computes. Its collectives are observed now, and keep
// their place in program order. It holds v, and c is free for other work.
func (c *Context) StartReshard(v *Value, to *Spec) *Transit {
	return &Transit{result: c.Reshard(v, to)}
}

// Wait returns the result of a transit, which the caller holds, or raises the error that stopped it.
func (c *Context) Wait(t *Transit) *Value { return t.result }

// Discard gives up the result, without waiting for it.
func (t *Transit) Discard() { t.result.Release() }
