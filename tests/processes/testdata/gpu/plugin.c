/* Stands in for the CUDA plugin, on top of the CPU plugin that MOCK_PLUGIN names. It prints the options of its client.
 * Where that joins several processes, each has one device, and a collective's operands travel through the key-value store. */
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

#define ARGS(type, ...) {.struct_size = PJRT_##type##_Args_STRUCT_SIZE, __VA_ARGS__}
#define CALL(type, args) assert(real->PJRT_##type(&args) == NULL)

static const PJRT_Api *real;
static PJRT_Api api;
static PJRT_Client_Create_Args joined;
static PJRT_Client *client;
static PJRT_Device *const *devices;
static int64_t node, nodes = 1, visible[4];
static size_t visible_count;
static int launches[4];

static PJRT_Error *attributes(PJRT_Plugin_Attributes_Args *args) {
    static PJRT_NamedValue version = {.name = "cuda_version", .name_size = 12};
    args->attributes = &version, args->num_attributes = 1;
    return NULL;
}

static PJRT_Error *platform(PJRT_Client_PlatformName_Args *args) {
    args->platform_name = "cuda", args->platform_name_size = 4;
    return NULL;
}

static PJRT_Error *as_error(PJRT_Error_Code code, const char *message, size_t size) {
    return (PJRT_Error *)(intptr_t)(message && size ? code : -1);
}

static PJRT_CallbackError error_maker = as_error;

static void put(const char *key, const char *value, size_t size) {
    PJRT_KeyValuePutCallback_Args args = {.key = key, .key_size = strlen(key), .value = value, .value_size = size};
    assert(joined.kv_put_callback(&args) == NULL);
}

static void get(const char *key, char *value, size_t size) {
    PJRT_KeyValueGetCallback_Args args = {
        .key = key, .key_size = strlen(key), .timeout_in_ms = 100000, .callback_error = &error_maker};
    assert(joined.kv_get_callback(&args) == NULL && args.value_size == size);
    memcpy(value, args.value, size);
    args.value_deleter_callback(args.value);
}

/* Every process learns of the others, by a value that is long and is no text. */
static void greet(void) {
    char key[32], mine[9000], theirs[9000];
    for (int other = 0; other < 2 * nodes; other++) {
        for (size_t i = 0; i < sizeof mine; i++) mine[i] = (char)(i * 7 + other % nodes);
        sprintf(key, "topology/%d", (int)(other % nodes));
        if (other == node) put(key, mine, sizeof mine);
        if (other >= nodes) get(key, theirs, sizeof theirs), assert(!memcmp(mine, theirs, sizeof mine));
    }
    PJRT_KeyValueTryGetCallback_Args absent = {.key = "absent", .key_size = 6, .callback_error = &error_maker};
    assert((intptr_t)joined.kv_try_get_callback(&absent) == PJRT_Error_Code_NOT_FOUND);
}

static PJRT_Error *create(PJRT_Client_Create_Args *args) {
    char line[200] = "client";
    int preallocates = 1;
    for (size_t i = 0; i < args->num_options; i++) {
        const PJRT_NamedValue *o = &args->create_options[i];
#define IS(text, kind) (!strncmp(o->name, text, o->name_size) && o->type == PJRT_NamedValue_##kind)
        if (IS("node_id", kInt64)) node = o->int64_value;
        else if (IS("num_nodes", kInt64)) nodes = o->int64_value;
        else if (IS("preallocate", kBool)) preallocates = o->bool_value;
        else if (IS("visible_devices", kInt64List)) memcpy(visible, o->int64_array_value, 8 * (visible_count = o->value_size));
        else assert(IS("allocator", kString));
    }
    assert(!preallocates);
    for (size_t i = 0; i < visible_count; i++) sprintf(line + strlen(line), " %d", (int)visible[i]);
    dprintf(1, "%s\n", line);
    joined = *args;
    if (nodes > 1) greet();
    PJRT_Client_Create_Args plain = ARGS(Client_Create);
    CALL(Client_Create, plain);
    PJRT_Client_Devices_Args all = ARGS(Client_Devices, .client = plain.client);
    CALL(Client_Devices, all);
    args->client = client = plain.client, devices = all.devices;
    return NULL;
}

static PJRT_Error *all_devices(PJRT_Client_Devices_Args *args) {
    args->devices = devices, args->num_devices = nodes * visible_count;
    return NULL;
}

static PJRT_Error *own_devices(PJRT_Client_AddressableDevices_Args *args) {
    args->addressable_devices = devices + node, args->num_addressable_devices = visible_count;
    return NULL;
}

static int index_of(PJRT_Device *device) {
    int index = 0;
    while (devices[index] != device) index++;
    return index;
}

static PJRT_Error *ordinal(PJRT_Device_LocalHardwareId_Args *args) {
    args->local_hardware_id = visible[index_of(args->device) - node];
    return NULL;
}

static void await(PJRT_Event *event) {
    PJRT_Event_Await_Args args = ARGS(Event_Await, .event = event);
    CALL(Event_Await, args);
}

/* Returns another process's operand, on its device here, and gives it this one's. */
static PJRT_Buffer *swap(PJRT_Buffer *mine, int other) {
    char key[32];
    PJRT_Buffer_Dimensions_Args dims = ARGS(Buffer_Dimensions, .buffer = mine);
    PJRT_Buffer_ElementType_Args type = ARGS(Buffer_ElementType, .buffer = mine);
    PJRT_Buffer_ToHostBuffer_Args out = ARGS(Buffer_ToHostBuffer, .src = mine);
    CALL(Buffer_Dimensions, dims), CALL(Buffer_ElementType, type), CALL(Buffer_ToHostBuffer, out);
    out.dst = malloc(out.dst_size);
    CALL(Buffer_ToHostBuffer, out), await(out.event);
    sprintf(key, "%d/%d/%d", (int)node, other, ++launches[other]);
    put(key, out.dst, out.dst_size);
    sprintf(key, "%d/%d/%d", other, (int)node, launches[other]);
    get(key, out.dst, out.dst_size);
    PJRT_Client_BufferFromHostBuffer_Args in = ARGS(Client_BufferFromHostBuffer, .client = client, .data = out.dst,
        .type = type.type, .dims = dims.dims, .num_dims = dims.num_dims, .device = devices[other]);
    CALL(Client_BufferFromHostBuffer, in);
    free(out.dst);
    return in.buffer;
}

static PJRT_Error *execute(PJRT_LoadedExecutable_Execute_Args *args) {
    if (args->execute_device || nodes == 1) return real->PJRT_LoadedExecutable_Execute(args);
    PJRT_LoadedExecutable_AddressableDevices_Args members =
        ARGS(LoadedExecutable_AddressableDevices, .executable = args->executable);
    CALL(LoadedExecutable_AddressableDevices, members);
    PJRT_Buffer *in[4], *out[4], *const *in_lists[4], **out_lists[4];
    PJRT_Event *done[4];
    size_t me = 0;
    assert(args->num_devices == 1 && args->num_args == 1);
    for (size_t i = 0; i < members.num_addressable_devices; i++) {
        int other = index_of(members.addressable_devices[i]);
        assert(other == index_of(members.addressable_devices[0]) + (int)i);
        in[i] = other == node ? args->argument_lists[0][0] : swap(args->argument_lists[0][0], other);
        in_lists[i] = &in[i], out_lists[i] = &out[i], me = other == node ? i : me;
    }
    PJRT_LoadedExecutable_Execute_Args all = ARGS(LoadedExecutable_Execute, .executable = args->executable,
        .options = args->options, .argument_lists = in_lists, .num_devices = members.num_addressable_devices,
        .num_args = 1, .output_lists = out_lists, .device_complete_events = done);
    CALL(LoadedExecutable_Execute, all);
    args->output_lists[0][0] = out[me], args->device_complete_events[0] = done[me];
    return NULL;
}

const PJRT_Api *GetPjrtApi(void) {
    const PJRT_Api *(*entry)(void) = dlsym(dlopen(getenv("MOCK_PLUGIN"), RTLD_NOW), "GetPjrtApi");
    api = *(real = entry());
    api.PJRT_Plugin_Attributes = attributes;
    api.PJRT_Client_Create = create;
    api.PJRT_Client_PlatformName = platform;
    api.PJRT_Client_Devices = all_devices;
    api.PJRT_Client_AddressableDevices = own_devices;
    api.PJRT_Device_LocalHardwareId = ordinal;
    api.PJRT_LoadedExecutable_Execute = execute;
    return &api;
}
