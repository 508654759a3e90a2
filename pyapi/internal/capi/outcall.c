/* This file wants the header's own prototypes, to fill in the table. */
#undef MC_IMPLEMENTATION
#include "outcall.h"

#include <dlfcn.h>

/* A callback that fails without a message must not be blamed for an older error. */
static void forget_error(void) {
    if (*mc_last_error()) mc_fail(MC_OK, "");
}

mc_status mcgo_call(mc_callback callback, const mc_call *call) {
    forget_error();
    return callback(call);
}

mc_status mcgo_kernel(const mc_op_def *def, const mc_kernel_call *call) {
    forget_error();
    return def->kernel(call);
}

mc_status mcgo_infer(const mc_op_def *def, const mc_infer_call *call) {
    forget_error();
    return def->infer(call);
}

void mcgo_destroy(mc_destructor destroy, void *data) {
    if (destroy) destroy(data);
}

#define ENTRY(name) mc_##name,
static const mc_api table = {MC_FUNCTIONS(ENTRY)};

mc_status mcgo_open_library(const char *path, const mc_op_library **library) {
    void *file = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!file) return mc_fail(MC_ERROR_OS, dlerror());
    __typeof__(mc_op_library_open) *open = (__typeof__(open))dlsym(file, "mc_op_library_open");
    if (!open) {
        mc_fail(MC_ERROR_VALUE, dlerror());
        dlclose(file);
        return MC_ERROR_VALUE;
    }
    forget_error();
    *library = open(&table);
    return *library ? MC_OK : MC_ERROR_CALLBACK;
}
