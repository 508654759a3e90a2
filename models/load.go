package models

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/modelconfig"
	"github.com/meshcast/meshcast/internal/pretrained"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tokenizer"
)

// Options adjust how a model is loaded. The zero value gives float32 weights on the default device.
type Options struct {
	DType mc.DType
	// Quantize is "int8" or "int4". Each weight is quantised as it is read.
	Quantize string
	// Mesh shares each layer among the ranks of its dim "tp", or of its only dim. A process reads only its own shards.
	// If there are several processes, all must make the same calls, one at a time.
	Mesh *mc.Mesh
	// NoTokenizer leaves tokenizer.json unread. Only the methods that take ids then work.
	NoTokenizer bool
	// Warn hears of keys and weights that are left out. By default they are logged.
	Warn func(message string)
}

const configFile = "config.json"

// readFile refuses a file of more bytes than the limit.
func readFile(folder, name string, limit int) ([]byte, error) {
	file, err := os.Open(filepath.Join(folder, name))
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(text) > limit {
		return nil, fmt.Errorf("%s has over %d bytes", name, limit)
	}
	return text, err
}

// readOptional leaves the target as it is if there is no such file.
func readOptional(folder, name string, target any) error {
	text, err := readFile(folder, name, modelconfig.MaxBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	if err := modelconfig.Unmarshal(text, target); err != nil {
		return fmt.Errorf("%s %w", name, err)
	}
	return nil
}

func (o Options) warn(warnings []string) {
	for _, message := range warnings {
		if o.Warn == nil {
			log.Print("meshcast: ", message)
		} else {
			o.Warn(message)
		}
	}
}

// load reads a model of the first family that has its type.
func load(
	folder string, options Options, loadTokenizer func(folder string) (*tokenizer.Tokenizer, error), families ...string,
) (n *network, err error) {
	text, err := readFile(folder, configFile, modelconfig.MaxBytes)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(filepath.Join(folder, "adapter_config.json")); err == nil {
		return nil, errors.New(
			"it has an adapter_config.json, and adapters are not supported; merge it into the weights")
	}
	settings, warnings, err := modelconfig.Read(modelconfig.FamilyOf(text, families), text)
	if err != nil {
		return nil, err
	}
	options.warn(warnings)
	n = &network{Settings: settings, dtype: cmp.Or(options.DType, mc.Float32), weights: map[string]*mc.Tensor{}}
	if !options.NoTokenizer {
		if n.tokenizer, err = loadTokenizer(folder); err != nil {
			return nil, err
		}
	}
	return n, mc.Try(func() {
		n.outline()
		n.shard(options.Mesh)
		n.quantize(options.Quantize)
		options.warn(n.read(filepath.Join(folder, settings.WeightsFile)))
	})
}

// outline makes each weight on meta.
func (n *network) outline() {
	if !n.dtype.IsFloat() {
		fault.Raise(fault.Type, "DType must be a floating-point one, got %v", n.dtype)
	}
	for _, w := range n.Weights() {
		for _, name := range w.Parameters {
			n.weights[name] = mc.NewParameter(mc.Zeros(w.ParameterShape(), mc.WithDType(n.dtype), mc.OnDevice(mc.Meta)))
		}
	}
}

// kindOf takes a weight's name. It returns "" for one that no plan cuts and that is never quantised.
func (n *network) kindOf(name string) string {
	layer := name[:strings.LastIndex(name, ".")]
	switch ndim := n.weights[name].NDim(); {
	case ndim == 3:
		return nn.KindExperts
	case ndim == 1 || strings.HasSuffix(layer, "mlp.gate"):
		return ""
	case slices.Contains([]string{"tokens", "positions", "token_types", "model.embed_tokens"}, layer):
		return nn.KindEmbedding
	default:
		return nn.KindLinear
	}
}

func (n *network) shard(mesh *mc.Mesh) {
	if mesh == nil {
		return
	}
	dim := "tp"
	if names := mesh.DimNames(); len(names) == 1 {
		dim = names[0]
	}
	var modules []nn.Module
	for _, name := range slices.Sorted(maps.Keys(n.weights)) {
		dot := strings.LastIndex(name, ".")
		if len(modules) == 0 || modules[len(modules)-1].Name != name[:dot] {
			modules = append(modules, nn.Module{Name: name[:dot]})
		}
		m := &modules[len(modules)-1]
		m.Kind, m.Parameters = cmp.Or(m.Kind, n.kindOf(name)),
			append(m.Parameters, nn.Named{Name: name[dot+1:], Tensor: inner(n.weights[name])})
	}
	// The plan names the module that has each stack of experts, and a head even if that has no weight of its own.
	for _, m := range modules {
		if m.Kind == nn.KindExperts {
			modules = append(modules, nn.Module{Name: m.Name[:strings.LastIndex(m.Name, ".")]})
		}
	}
	if n.IsTied {
		modules = append(modules,
			nn.Module{Name: "head", Kind: nn.KindLinear}, nn.Module{Name: "lm_head", Kind: nn.KindLinear})
	}
	nn.Parallelize(autograd.Default, modules, mesh, dim, pretrained.Plan(n.Type, n.Experts > 0))
}

func (n *network) quantize(kind string) {
	if kind == "" {
		return
	}
	table := n.Weights()[0].Parameters[0]
	for name, w := range n.weights {
		own := kind
		if name == table && n.IsTied {
			own = weight.KindOfTiedTable(kind)
		}
		if layer := n.kindOf(name); layer == nn.KindLinear || layer == nn.KindEmbedding {
			n.weights[name] = apply(weight.Quantize, w.Detach(), own)
		}
	}
}

func (n *network) read(path string) (warnings []string) {
	model := pretrained.Model{Settings: &n.Settings, Parameters: map[string]*autograd.Tensor{}, DType: n.dtype}
	for name, t := range n.weights {
		model.Parameters[name] = inner(t)
	}
	return pretrained.Load(autograd.Default, model, path, func(*autograd.Tensor) {})
}

func inner(t *mc.Tensor) *autograd.Tensor { return (*autograd.Tensor)(t) }

// apply calls an op that the Go API has no method for.
func apply(op *autograd.Op, given ...any) *mc.Tensor {
	for i, each := range given {
		if t, ok := each.(*mc.Tensor); ok {
			given[i] = inner(t)
		}
	}
	args := bridge.PackAll(given)
	return (*mc.Tensor)(autograd.ScopeOf(args).Apply(nil, op, args)[0])
}

// oneOrMany reads a JSON number, or a list of them.
type oneOrMany []int

func (ids *oneOrMany) UnmarshalJSON(text []byte) error {
	if !strings.HasPrefix(string(text), "[") && string(text) != "null" {
		text = []byte("[" + string(text) + "]")
	}
	return json.Unmarshal(text, (*[]int)(ids))
}
