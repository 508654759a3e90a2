// Package friend lets the layer packages share machinery without promising it to users.
//
// A package that has any offers one function, Internal, which takes a Key. No other module can make one.
package friend

// Key opens a package's machinery.
type Key struct{ _ [0]int }
