/* Each thread's last error. It is on the heap, because Go puts a library's thread-local
 * variables in the loader's static block, which has only a few hundred bytes to spare. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "meshcast.h"

static pthread_key_t last_error;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&last_error, free); }

const char *mc_last_error(void) {
    const char *message = pthread_getspecific(last_error);
    return message ? message : "";
}

mc_status mc_fail(mc_status status, const char *message) {
    /* The message may be the old one. */
    char *old = pthread_getspecific(last_error);
    pthread_setspecific(last_error, message ? strdup(message) : NULL);
    free(old);
    return status;
}
