package job

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/mpi"
)

// launcher is what the environment says of the program that started this process.
type launcher struct {
	name string
	// variable gave size, the number of processes, which is 0 if the launcher does not tell.
	variable string
	size     int
	// libraries has the names of those that can talk to it, the likeliest first.
	libraries []string
}

const hydra = "MPICH's mpiexec"

var (
	mpichLibraries = []string{"libmpi.so.12", "libmpich.so.12", "libmpi.12.dylib"}
	ompiLibraries  = []string{"libmpi.so.40", "libmpi.40.dylib"}
	abiLibraries   = []string{"libmpi_abi.so.1", "libmpi_abi.1.dylib"}
)

// MemberVariable marks the children of a process, which inherit its launcher's variables but are not in the job.
const MemberVariable = "MESHCAST_JOB_MEMBER"

func membership(getenv func(string) string) string {
	var values []string
	names := []string{"PMI_RANK", "PMI_SIZE", "PMI_FD", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_RANK", "SLURM_STEP_ID"}
	for _, name := range names {
		values = append(values, getenv(name))
	}
	return strings.Join(values, ",")
}

// findLauncher returns nil if this process is on its own. A batch script has
// SLURM_NTASKS too, so only the variable of a step counts.
func findLauncher(getenv func(string) string) *launcher {
	if getenv(MemberVariable) == membership(getenv) {
		return nil
	}
	mpichFirst, ompiFirst := slices.Concat(mpichLibraries, abiLibraries), slices.Concat(ompiLibraries, abiLibraries)
	either := slices.Concat(mpichFirst, ompiLibraries)
	if getenv("PMIX_RANK") != "" {
		either = slices.Concat(ompiFirst, mpichLibraries)
	}
	known := []launcher{
		{name: "Open MPI's mpiexec", variable: "OMPI_COMM_WORLD_SIZE", libraries: ompiFirst},
		{name: hydra, variable: "PMI_SIZE", libraries: mpichFirst},
		{name: "srun", variable: "SLURM_STEP_NUM_TASKS", libraries: either},
	}
	for _, l := range known {
		size, err := strconv.Atoi(getenv(l.variable))
		switch {
		case err != nil:
			continue
		case size < 2:
			return nil
		}
		l.size = size
		return &l
	}
	if getenv("PMIX_RANK") != "" || getenv("PMI_PORT") != "" {
		return &launcher{name: "a PMI launcher", libraries: either}
	}
	return nil
}

// foreignLauncherWarning is for a process of several that were started by a launcher which knows nothing of MPI.
func foreignLauncherWarning(getenv func(string) string) string {
	if getenv(MemberVariable) != "" {
		return ""
	}
	for _, l := range [][3]string{
		{"torchrun", "TORCHELASTIC_RUN_ID", "WORLD_SIZE"},
		{"torchrun or a launcher like it", "RANK", "WORLD_SIZE"},
		{"torchrun or a launcher like it", "LOCAL_RANK", "WORLD_SIZE"},
		{"Paddle's launcher", "PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"},
	} {
		name, marker, variable := l[0], l[1], l[2]
		if size, _ := strconv.Atoi(getenv(variable)); size > 1 && getenv(marker) != "" {
			return fmt.Sprintf("%s started %d processes (%s), but they cannot join each other: each is a whole job, "+
				"with every rank, and saves over the others' files; start them with mpiexec -n %d, or set %s=0 if that is meant",
				name, size, variable, size, joinVariable)
		}
	}
	return ""
}

const libraryRemedy = `install the library that belongs to the launcher (pip install "meshcast[mpi]" brings MPICH and its mpiexec), ` +
	"or set MESHCAST_MPI_LIBRARY to its path"

// openLibrary loads the library that the user named, or the one in the process already, or the launcher's.
func (l *launcher) openLibrary() (*mpi.Library, error) {
	if path := clib.Setting("MESHCAST_MPI_LIBRARY"); path != "" {
		library, err := mpi.Open(path)
		if err != nil {
			return nil, fmt.Errorf("MESHCAST_MPI_LIBRARY must name an MPI library, such as %s: %w", l.libraries[0], err)
		}
		return library, nil
	}
	var failures []string
	for _, path := range slices.Concat(loadedLibraries(), l.installedLibraries(), l.libraries) {
		library, err := mpi.Open(path)
		if err == nil {
			return library, nil
		}
		if filepath.IsAbs(path) {
			failures = append(failures, " ("+err.Error()+")")
		}
	}
	return nil, fmt.Errorf("%s started this process, but none of %s can be loaded%s; %s",
		l.name, strings.Join(l.libraries, ", "), strings.Join(failures, ""), libraryRemedy)
}

var mappedLibrary = regexp.MustCompile(`(?m) (/.*/libmpi(ch|_abi)?\.so[.\d]*)$`)

// loadedLibraries finds what mpi4py or the program itself has loaded.
func loadedLibraries() (paths []string) {
	maps, _ := os.ReadFile("/proc/self/maps")
	for _, match := range mappedLibrary.FindAllSubmatch(maps, -1) {
		paths = append(paths, string(match[1]))
	}
	return slices.Compact(paths)
}

// installedLibraries looks beside the launcher, and then in the environment that this program runs from.
func (l *launcher) installedLibraries() (paths []string) {
	var prefixes []string
	for _, program := range append(launcherPrograms(), os.Args[:min(len(os.Args), 1)]...) {
		if filepath.IsAbs(program) {
			prefixes = append(prefixes, filepath.Dir(filepath.Dir(program)))
		}
	}
	for _, prefix := range append(prefixes, os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX")) {
		for _, name := range l.libraries {
			for _, folder := range []string{"lib", "lib64"} {
				path := filepath.Join(prefix, folder, name)
				if _, err := os.Stat(path); err == nil && prefix != "" {
					paths = append(paths, path)
				}
			}
		}
	}
	return paths
}
