package api

import (
	"errors"

	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// CheckOp runs the rule checker on a callback, and returns what is wrong with it, or "".
func CheckOp(scope int64, name string, callback int64, inputs string) (problem string, err error) {
	defer guard(&err)
	failure := customop.Check(handles.Scope(scope), name, requiredCallback(callback), decodeTensors(inputs))
	if mismatch := new(customop.Mismatch); errors.As(failure, &mismatch) {
		return mismatch.Error(), nil
	} else if failure != nil {
		panic(failure)
	}
	return "", nil
}
