// Package checkpoint saves tensors and training state, and loads them on any layout.
//
// docs/checkpoint-format.md defines the format. Nothing is allocated on a file's word
// until the file is seen to hold that much. A write becomes visible by one rename,
// after everything that it names is on the disk. In a job of several processes, work
// that can fail in just one of them runs inside together, so that all raise the same error.
package checkpoint
