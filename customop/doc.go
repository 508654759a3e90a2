// Package customop turns a user's kernel into an op with the same record as
// the built-in ones, so that it is validated, converted, planned and
// differentiated by the same code.
//
// A signature such as "bh,h->bh" labels the axes of each input and output. Only
// labels listed as split or summed are ever sharded. Without a signature, the
// inputs are replicated and so are the outputs.
//
// [Check] is the rule checker, for custom and built-in ops alike.
package customop
