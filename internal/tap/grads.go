package tap

import "github.com/meshcast/meshcast/internal/thread"

// A leaf's gradient is reached by a call that carries no scope, so a capture for inference watches its thread for that.

type gradWatcher struct {
	hear   func(leaf any, replaced bool)
	paused bool
}

var gradWatchers thread.Slot

// WatchGrads has hear called before this goroutine reads or replaces a gradient, until it calls stop.
func WatchGrads(hear func(leaf any, replaced bool)) (stop func()) {
	return gradWatchers.Set(&gradWatcher{hear: hear})
}

// UsedGrad tells this thread's listener and its watcher, if it has them.
func UsedGrad(leaf any, replaced bool) {
	if Any() {
		Tell(func(l Listener) { l.UsedGrad(leaf, replaced) })
	}
	if !gradWatchers.InUse() {
		return
	}
	if w, ok := gradWatchers.Get().(*gradWatcher); ok && !w.paused {
		w.paused = true
		defer func() { w.paused = false }()
		w.hear(leaf, replaced)
	}
}
