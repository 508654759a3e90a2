package api

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/tensor"
)

func TestEnumerationsThatAreCastHaveTheirLayersOrder(t *testing.T) {
	assert.Equal(t, []Policy{PolicyAuto, PolicyWarn, PolicyError},
		[]Policy{Policy(bridge.PolicyAuto), Policy(bridge.PolicyWarn), Policy(bridge.PolicyError)})
	assert.Equal(t, []Device{DeviceCPU, DeviceMeta, DeviceXlaCPU, DeviceCUDA},
		[]Device{Device(tensor.CPU), Device(tensor.Meta), Device(tensor.XLACPU), Device(tensor.CUDA)})
	assert.Equal(t, []RandomChoice{RandomIfResuming, RandomRestored, RandomKept}, []RandomChoice{
		RandomChoice(checkpoint.RandomIfResuming), RandomChoice(checkpoint.RandomRestored), RandomChoice(checkpoint.RandomKept),
	})
}
