/* Go raises the soft limit on open files. That breaks select, in the host and in its children. */
#include <sys/resource.h>

static struct rlimit before;
static int is_known;

/* The priority puts this before the constructor that starts Go. */
__attribute__((constructor(101))) static void note_file_limit(void) {
    is_known = getrlimit(RLIMIT_NOFILE, &before) == 0;
}

__attribute__((visibility("hidden"))) void mc_restore_file_limit(void) {
    struct rlimit now;
    if (!is_known || getrlimit(RLIMIT_NOFILE, &now) < 0) return;
#ifdef __linux__
    /* Go starts on a thread of its own. Any limit but Go's choice is one that the host has set meanwhile. */
    if (now.rlim_cur != now.rlim_max - 1) return;
#endif
    now.rlim_cur = before.rlim_cur;
    setrlimit(RLIMIT_NOFILE, &now);
}
