// Package ref has a variable for the record of each built-in op, to apply or to compare with:
//
//	if node.op == ref.Multiply {
//
// Each pointer is valid from the start. Its record is filled in when package ops registers it.
package ref

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/friend"
)

var builtin = autograd.Internal(friend.Key{}).Builtin
