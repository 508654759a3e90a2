package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
)

const maxFrameTokens = 1024

// A frame is the special tokens that the post-processor puts around one text.
type frame struct{ before, after []int }

type frameSpec struct {
	Type          string
	Processors    []*frameSpec
	Cls, Sep      []json.RawMessage // a token and its id
	Single        []struct{ SpecialToken, Sequence *struct{ ID string } }
	SpecialTokens map[string]struct{ IDs []int } `json:"special_tokens"`
}

func (t *Tokenizer) readFrame(file *fileSpec) error {
	steps, err := flatten("post-processor", file.PostProcessor, func(s *frameSpec) ([]*frameSpec, bool) {
		return s.Processors, s.Type == "Sequence"
	})
	if err != nil {
		return err
	}
	// ByteLevel only adjusts offsets, which we do not report.
	steps = slices.DeleteFunc(steps, func(s *frameSpec) bool { return s.Type == "ByteLevel" })
	for i, step := range steps {
		if t.frame, err = step.frame(); err != nil {
			return err
		}
		if i > 0 {
			return unsupported("the post-processor " + step.Type + " after " + steps[0].Type)
		}
	}
	for _, id := range slices.Concat(t.frame.before, t.frame.after) {
		if _, ok := t.tokens[id]; !ok {
			return fmt.Errorf("the post-processor adds the id %d, which no token has", id)
		}
	}
	return nil
}

func (s *frameSpec) frame() (frame, error) {
	switch s.Type {
	case "TemplateProcessing":
		return s.template()
	case "BertProcessing", "RobertaProcessing":
		var cls, sep int
		if len(s.Cls) != 2 || len(s.Sep) != 2 || json.Unmarshal(s.Cls[1], &cls) != nil ||
			json.Unmarshal(s.Sep[1], &sep) != nil {
			return frame{}, fmt.Errorf("the cls and the sep of %s must each be a token and its id", s.Type)
		}
		return frame{[]int{cls}, []int{sep}}, nil
	}
	return frame{}, unknownKind("post-processor", s.Type,
		"TemplateProcessing, BertProcessing, RobertaProcessing, ByteLevel and Sequence")
}

func (s *frameSpec) template() (frame, error) {
	var f frame
	side, texts := &f.before, 0
	for _, piece := range s.Single {
		switch {
		case piece.Sequence != nil && piece.Sequence.ID == "A":
			side = &f.after
			texts++
		case piece.SpecialToken != nil:
			token, ok := s.SpecialTokens[piece.SpecialToken.ID]
			if !ok {
				return f, fmt.Errorf("the template's special_tokens lack %.80q", piece.SpecialToken.ID)
			}
			*side = append(*side, token.IDs...)
		default:
			return f, errors.New("the single template may hold only special tokens and the sequence A")
		}
		if len(f.before)+len(f.after) > maxFrameTokens {
			return f, fmt.Errorf("the template adds more than the limit of %d tokens", maxFrameTokens)
		}
	}
	if texts != 1 {
		return f, unsupported(fmt.Sprintf("a TemplateProcessing that has the text %d times", texts))
	}
	return f, nil
}
