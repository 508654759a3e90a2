/* The C helpers of this package. Go cannot call through a function pointer itself. */
#include <stdlib.h>

#include "meshcast.h"

mc_status mcgo_call(mc_callback callback, const mc_call *call);
mc_status mcgo_kernel(const mc_op_def *def, const mc_kernel_call *call);
mc_status mcgo_infer(const mc_op_def *def, const mc_infer_call *call);
void mcgo_destroy(mc_destructor destroy, void *data);

/* Sets the last error if it fails. */
mc_status mcgo_open_library(const char *path, const mc_op_library **library);
