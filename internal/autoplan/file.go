package autoplan

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pipeline"
	"github.com/meshcast/meshcast/internal/schedule"
	"github.com/meshcast/meshcast/tensor"
)

const (
	formatName = "meshcast plan"
	// Only a plan with a pipeline has the later version, so that older readers take any other.
	flatVersion, pipelineVersion = 1, 2
	mostFileBytes                = 64 << 20
)

// Text returns the plan as JSON, with a line for each parameter. docs/plans.md has the format.
func (p *Plan) Text() string {
	mesh := map[string]any{"shape": p.Mesh.Shape(), "dim_names": p.Mesh.DimNames()}
	if ranks := p.Mesh.Ranks(); !slices.IsSorted(ranks) || ranks[len(ranks)-1] >= len(ranks) {
		mesh["process_ids"] = ranks
	}
	var inputs, placements, shapes, reshards, recompute []string
	for _, each := range p.Inputs {
		inputs = append(inputs, spell(each))
	}
	for _, entry := range p.Parameters {
		placements = append(placements, oneLine(entry.Name)+": "+spell(entry.Placements))
		if entry.Shape != nil {
			shapes = append(shapes, oneLine(entry.Name)+": "+oneLine(append([]int{}, entry.Shape...)))
		}
	}
	for _, entry := range p.Reshards {
		reshards = append(reshards, oneLine(entry.Name)+": "+spell(entry.Placements))
	}
	for _, name := range p.Recompute {
		recompute = append(recompute, oneLine(name))
	}
	notes, _ := json.MarshalIndent(p.Notes, "  ", "  ")
	head := []string{
		`"format": ` + oneLine(formatName), `"version": ` + oneLine(flatVersion),
		`"mesh": ` + oneLine(mesh), `"stage": ` + oneLine(p.Stage),
	}
	if p.Pipeline != nil {
		listed := *p.Pipeline
		listed.SplitAt = append([]string{}, listed.SplitAt...)
		text, _ := json.MarshalIndent(listed, "  ", "  ")
		head[1] = `"version": ` + oneLine(pipelineVersion)
		head = append(head, `"pipeline": `+string(text))
	}
	return "{\n  " + strings.Join(append(head,
		`"inputs": `+block("[]", inputs), `"placements": `+block("{}", placements),
		`"reshards": `+block("{}", reshards),
		`"recompute": `+block("[]", recompute), `"shapes": `+block("{}", shapes), `"notes": `+string(notes),
	), ",\n  ") + "\n}\n"
}

func oneLine(value any) string { return estimate.Encode(value) }

func spell(placements dist.Placements) string {
	words := make([]string, len(placements))
	for i, p := range placements {
		words[i] = strconv.Quote(p.String())
	}
	return "[" + strings.Join(words, ", ") + "]"
}

func block(brackets string, lines []string) string {
	if lines == nil {
		return brackets
	}
	return brackets[:1] + "\n    " + strings.Join(lines, ",\n    ") + "\n  " + brackets[1:]
}

// member is one of an object's, in the order of the text.
type member struct {
	name string
	text json.RawMessage
}

// membersOf refuses a name that comes twice, of which a decoder would keep the last.
func membersOf(what string, text json.RawMessage) (members []member) {
	if text == nil {
		return nil
	}
	decoder, seen := json.NewDecoder(bytes.NewReader(text)), map[string]bool{}
	if first, _ := decoder.Token(); first != json.Delim('{') {
		fault.Raise(fault.Value, "%s must be an object", what)
	}
	for decoder.More() {
		var m member
		name, _ := decoder.Token()
		m.name, _ = name.(string)
		if seen[m.name] {
			fault.Raise(fault.Value, "%s has %q twice", what, m.name)
		}
		_ = decoder.Decode(&m.text)
		seen[m.name] = true
		members = append(members, m)
	}
	return members
}

func decode[T any](what, expected string, text json.RawMessage) (value T) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	if text != nil && (string(text) == "null" || decoder.Decode(&value) != nil) {
		fault.Raise(fault.Value, "%s must be %s, got %.80s", what, expected,
			strings.Join(strings.Fields(string(text)), " "))
	}
	return value
}

// Parse is the reverse of Text. It checks all that can be checked without the model.
func Parse(text string) *Plan {
	whole := []byte(strings.TrimPrefix(text, "\ufeff"))
	var syntax *json.SyntaxError
	if err := json.Unmarshal(whole, new(json.RawMessage)); errors.As(err, &syntax) {
		before := whole[:min(int(syntax.Offset), len(whole))]
		line := strings.TrimSpace(string(before[bytes.LastIndexByte(bytes.TrimRight(before, " \r\n\t\""), '\n')+1:]))
		fault.Raise(fault.Value, "the plan is not JSON: %v, on line %d, after %.80q",
			err, 1+bytes.Count(before, []byte("\n")), line)
	}
	fields := map[string]json.RawMessage{}
	for _, m := range membersOf("the plan", whole) {
		fields[m.name] = m.text
	}
	if decode[string]("format", "a string", fields["format"]) != formatName {
		fault.Raise(fault.Value, "the text is no plan: its format must be %q", formatName)
	}
	switch version := decode[int]("version", "an integer", fields["version"]); {
	case version != flatVersion && version != pipelineVersion:
		fault.Raise(fault.Value, "the plan has format version %d, but this meshcast reads versions %d and %d",
			version, flatVersion, pipelineVersion)
	case (version == pipelineVersion) != (fields["pipeline"] != nil):
		fault.Raise(fault.Value, "the plan has version %d, but must have version %d with a pipeline, and %d without",
			version, pipelineVersion, flatVersion)
	}
	known := []string{
		"format", "version", "mesh", "stage", "placements", "inputs", "reshards",
		"recompute", "shapes", "notes", "pipeline",
	}
	for _, m := range membersOf("the plan", whole) {
		if !slices.Contains(known, m.name) {
			fault.Raise(fault.Value, "the plan has %q, which is none of %q", m.name, known)
		}
	}
	for _, name := range known[:6] {
		if fields[name] == nil {
			fault.Raise(fault.Value, "the plan has no %q", name)
		}
	}
	return parseFields(fields)
}

func parseFields(fields map[string]json.RawMessage) *Plan {
	grid := decode[struct {
		Shape []int    `json:"shape"`
		Names []string `json:"dim_names"`
		Ranks []int    `json:"process_ids"`
	}]("mesh", "an object with a shape, dim_names and perhaps process_ids", fields["mesh"])
	p := &Plan{
		Mesh:  dist.NewMesh(grid.Shape, grid.Ranks, grid.Names),
		Stage: decode[int]("stage", "an integer", fields["stage"]),
	}
	if p.Stage < 0 || p.Stage > 3 {
		fault.Raise(fault.Value, "stage must be 0, 1, 2 or 3, got %d", p.Stage)
	}
	for i, text := range decode[[]json.RawMessage]("inputs", "a list", fields["inputs"]) {
		p.Inputs = append(p.Inputs, p.parsePlacements(fmt.Sprintf("input %d", i), text))
	}
	shapes := map[string]tensor.Shape{}
	for _, m := range membersOf("shapes", fields["shapes"]) {
		shapes[m.name] = decode[[]int](fmt.Sprintf("the shape of %q", m.name), "a list of integers", m.text)
	}
	for _, m := range membersOf("placements", fields["placements"]) {
		entry := Entry{m.name, p.parsePlacements(strconv.Quote(m.name), m.text), shapes[m.name]}
		p.Parameters = append(p.Parameters, entry)
		if entry.Shape != nil {
			checkAxes(m.name, entry.Placements, len(entry.Shape))
		}
	}
	for _, m := range membersOf("reshards", fields["reshards"]) {
		p.Reshards = append(p.Reshards, Entry{
			Name: m.name, Placements: p.parsePlacements(strconv.Quote(m.name), m.text),
		})
	}
	p.Recompute = decode[[]string]("recompute", "a list of modules' names", fields["recompute"])
	p.Notes = decode[Notes]("notes", "as they were saved, or left out", fields["notes"])
	if text := fields["pipeline"]; text != nil {
		membersOf("pipeline", text)
		p.Pipeline = decode[*Pipeline]("pipeline", "an object with split_at, microbatches and a schedule", text)
		p.checkPipeline()
	}
	return p
}

func (p *Plan) checkPipeline() {
	options, positions := p.Pipeline, 1
	if options.Microbatches < 1 || options.Microbatches > pipeline.MostMicrobatches {
		fault.Raise(fault.Value, "microbatches must be between 1 and %d, got %d",
			pipeline.MostMicrobatches, options.Microbatches)
	}
	if p.Stage > 0 && p.StageDim() == "" {
		fault.Raise(fault.Value, "stage must be 0, since the mesh has no dim but the pipeline's")
	}
	if p.isCut() {
		dim := slices.Index(p.Mesh.DimNames(), PipelineDim)
		if dim < 0 {
			fault.Raise(fault.Value, "the plan has split_at, but its mesh has no dim %q", PipelineDim)
		}
		positions = p.Mesh.Shape()[dim]
		entries := slices.Concat(p.Parameters, p.Reshards)
		for i, placements := range p.Inputs {
			entries = append(entries, Entry{Name: fmt.Sprintf("input %d", i), Placements: placements})
		}
		for _, entry := range entries {
			if !entry.Placements[dim].IsReplicate() {
				fault.Raise(fault.Value, "the plan has %q %v along %q, which the stages need",
					entry.Name, entry.Placements[dim], PipelineDim)
			}
		}
	}
	schedule.Check(options.Schedule, len(options.SplitAt)+1, positions)
}

var shardPattern = regexp.MustCompile(`^Shard\((\d{1,2})\)$`)

func (p *Plan) parsePlacements(name string, text json.RawMessage) (all dist.Placements) {
	what := "the placements of " + name
	expected := fmt.Sprintf(`a list of %d, each "Replicate()" or "Shard(axis)"`, p.Mesh.NDim())
	words := decode[[]string](what, expected, text)
	for _, word := range words {
		if found := shardPattern.FindStringSubmatch(word); found != nil {
			axis, _ := strconv.Atoi(found[1])
			all = append(all, dist.Shard(axis))
		} else if word == dist.Replicate().String() {
			all = append(all, dist.Replicate())
		}
	}
	if len(all) != len(words) || len(all) != p.Mesh.NDim() {
		fault.Raise(fault.Value, "%s must be %s, got %.40q", what, expected, words[:min(len(words), 8)])
	}
	return all
}

// Load reads a plan's file.
func Load(path string) *Plan {
	defer fault.Name("Plan.load")
	file, err := os.Open(path) //nolint:gosec // It is the user's own.
	raiseIfRefused(err)
	defer func() { _ = file.Close() }()
	text, err := io.ReadAll(io.LimitReader(file, mostFileBytes+1))
	raiseIfRefused(err)
	if len(text) > mostFileBytes {
		fault.Raise(fault.Value, "a plan's file must have at most %d bytes", mostFileBytes)
	}
	return Parse(string(text))
}

func raiseIfRefused(err error) {
	if err != nil {
		panic(&fault.Error{Kind: fault.OS, Message: err.Error(), Cause: err})
	}
}

// Save writes a page, if the path ends in .html, or else JSON: the plan's if there is one, or else the estimate's.
// Either may be nil. The new file replaces any old one whole.
func Save(path string, p *Plan, e *estimate.Estimate) {
	defer fault.Name("save")
	var text string
	switch suffix := strings.ToLower(filepath.Ext(path)); {
	case suffix == ".html" || suffix == ".htm":
		text = page(p, e)
	case p != nil:
		text = p.Text()
	default:
		text = estimate.Encode(e)
	}
	// Every process of a job may be writing the same text.
	part, err := os.CreateTemp(filepath.Dir(path), ".plan-*")
	raiseIfRefused(err)
	defer func() { _ = os.Remove(part.Name()) }()
	_, err = part.WriteString(text)
	raiseIfRefused(errors.Join(err, part.Chmod(0o644), part.Close()))
	raiseIfRefused(os.Rename(part.Name(), path))
}
