package kernel

func float32Updates() *UpdateSet[float32] {
	if Float32.Name == "portable" {
		return portableUpdates[float32]()
	}
	return &UpdateSet[float32]{
		Adam:       func(w, g, mean, square []float32, c *Adam[float32]) { adamAVX2(w, g, mean, square, &c.Sign) },
		Descend:    func(w, g []float32, c *Descent[float32]) { descendAVX2(w, g, &c.Sign) },
		Momentum:   func(w, g, velocity []float32, c *Descent[float32]) { momentumAVX2(w, g, velocity, &c.Sign) },
		SumSquares: sumSquaresWideAVX2,
	}
}
