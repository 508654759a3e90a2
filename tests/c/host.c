/* Loads the library as a host with settings of its own would, and prints what became of them. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "meshcast.h"

int main(int argc, char **argv) {
    struct rlimit files;
    mc_status (*new_trace)(mc_handle *);
    mc_handle trace;
    void *library;
    if (argc != 2 || getrlimit(RLIMIT_NOFILE, &files) < 0) return 1;
    files.rlim_cur = 200;
    if (setrlimit(RLIMIT_NOFILE, &files) < 0 || !(library = dlopen(argv[1], RTLD_NOW))) return 2;
    *(void **)&new_trace = dlsym(library, "mc_trace_new");
    if (new_trace(&trace) != MC_OK || getrlimit(RLIMIT_NOFILE, &files) < 0) return 3;
    printf("%ld\n", (long)files.rlim_cur);
    return 0;
}
