// Bootstrap runs internal/gen, from the module root, while the code that gen writes is out of date.
//
// Gen imports ops, whose formulas call the generated package op, perhaps for an op or a parameter that is new. Gen
// runs no formula, so it is built from a copy of ops in which those calls go to stand-ins that accept anything.
package main

import (
	"encoding/json"
	"log"
	"os"
	"os/exec"
	"path/filepath"
)

func main() {
	if err := generate(); err != nil {
		log.Fatal(err)
	}
}

func generate() error {
	scratch, err := os.MkdirTemp("", "meshcast-gen")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(scratch) }()
	sources, err := readSources(".")
	if err != nil {
		return err
	}
	loose, err := loosen(sources)
	if err != nil {
		return err
	}
	overlay, err := writeOverlay(scratch, loose)
	if err != nil {
		return err
	}
	gen := exec.Command("go", "run", "-overlay", overlay, "./internal/gen")
	gen.Stdout, gen.Stderr = os.Stdout, os.Stderr
	return gen.Run()
}

// readSources returns package ops and the generated functions, by their paths from the module root.
func readSources(root string) (map[string]string, error) {
	paths, err := filepath.Glob(filepath.Join(root, "ops", "*.go"))
	if err != nil {
		return nil, err
	}
	for i, path := range paths {
		paths[i] = "ops/" + filepath.Base(path)
	}
	sources := map[string]string{}
	for _, path := range append(paths, generatedFunctions) {
		source, err := os.ReadFile(filepath.Join(root, path))
		if err != nil {
			return nil, err
		}
		sources[path] = string(source)
	}
	return sources, nil
}

// writeOverlay returns the file for go's -overlay flag.
func writeOverlay(folder string, files map[string]string) (string, error) {
	replaced := map[string]string{}
	for path, source := range files {
		replaced[path] = filepath.Join(folder, path)
		if err := os.MkdirAll(filepath.Dir(replaced[path]), 0o755); err != nil {
			return "", err
		}
		if err := os.WriteFile(replaced[path], []byte(source), 0o644); err != nil {
			return "", err
		}
	}
	encoded, err := json.Marshal(map[string]any{"Replace": replaced})
	if err != nil {
		return "", err
	}
	overlay := filepath.Join(folder, "overlay.json")
	return overlay, os.WriteFile(overlay, encoded, 0o644)
}
