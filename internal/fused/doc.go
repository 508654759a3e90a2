// Package fused has the ops that compile's passes put in place of a transformer's layers and of large products.
//
// They are for inference. They are not registered, and trust their callers to have checked the operands.
package fused
