package job

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func getenvOf(environment string) func(string) string {
	variables := map[string]string{}
	for _, pair := range strings.Fields(environment) {
		name, value, _ := strings.Cut(pair, "=")
		variables[name] = value
	}
	return func(name string) string { return variables[name] }
}

func TestLaunchersWithoutMPIGetAWarning(t *testing.T) {
	for environment, warns := range map[string]bool{
		"":             false,
		"WORLD_SIZE=2": false,
		"TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=1":   false,
		"TORCHELASTIC_RUN_ID=none RANK=1 WORLD_SIZE=2":   true,
		"RANK=0 WORLD_SIZE=8":                            true,
		"PADDLE_TRAINER_ID=0 PADDLE_TRAINERS_NUM=2":      true,
		"RANK=0 WORLD_SIZE=8 " + MemberVariable + "=0,8": false,
	} {
		require.Equal(t, warns, strings.Contains(foreignLauncherWarning(getenvOf(environment)), "mpiexec"), environment)
	}
}

func TestLaunchersAreKnownByTheirVariables(t *testing.T) {
	for environment, library := range map[string]string{
		"":                                                      "",
		"PMI_SIZE=4 PMI_RANK=1":                                 "libmpi.so.12",
		"PMI_SIZE=1 PMI_RANK=0":                                 "",
		"OMPI_COMM_WORLD_SIZE=2 PMIX_RANK=0":                    "libmpi.so.40",
		"SLURM_NTASKS=8 SLURM_PROCID=0":                         "",
		"SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0":                    "",
		"SLURM_STEP_NUM_TASKS=8":                                "libmpi.so.12",
		"SLURM_STEP_NUM_TASKS=8 PMIX_RANK=3":                    "libmpi.so.40",
		"SLURM_STEP_NUM_TASKS=1 PMI_SIZE=8":                     "libmpi.so.12",
		"PMI_SIZE=4 PMI_RANK=1 " + MemberVariable + "=1,4,,,,,": "",
	} {
		got := ""
		if l := findLauncher(getenvOf(environment)); l != nil {
			got = l.libraries[0]
		}
		require.Equal(t, library, got, environment)
	}
}

func TestNamesOfProcesses(t *testing.T) {
	require.Equal(t, "process 3", Names([]int{3}))
	require.Equal(t, "processes 0, 1 and 3", Names([]int{0, 1, 3}))
	require.Equal(t, "processes 0 to 5 and 7", Names([]int{0, 1, 2, 3, 4, 5, 7}))
}
