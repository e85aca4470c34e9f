// A Vulkan driver that passes everything on to REAL_DRIVER, but counts its work, has little memory and can be lost.
//
// It refuses any allocation above 100 MB. Once the file `lose-at-submit` or `lose-at-wait` exists, that call finds the device lost.

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OUT_OF_DEVICE_MEMORY = -2, DEVICE_LOST = -4 };

typedef struct {
    int type;
    const void *next;
    uint64_t size;
} Allocation;

int submissions, pipelines;

static void *(*real_lookup)(void *, const char *);
static int (*real_allocate)(void *, const Allocation *, const void *, void *);
static int (*real_submit)(void *, uint32_t, const void *, uint64_t);
static int (*real_compile)(void *, uint64_t, uint32_t, const void *, const void *, void *);
static int (*real_wait)(void *, const void *, uint64_t);

static int allocate(void *device, const Allocation *allocation, const void *allocator, void *memory) {
    return allocation->size > 100000000 ? OUT_OF_DEVICE_MEMORY : real_allocate(device, allocation, allocator, memory);
}

static int submit(void *queue, uint32_t count, const void *work, uint64_t fence) {
    submissions++;
    return access("lose-at-submit", F_OK) ? real_submit(queue, count, work, fence) : DEVICE_LOST;
}

static int compile(void *device, uint64_t cache, uint32_t count, const void *shaders, const void *allocator, void *made) {
    pipelines += count;
    return real_compile(device, cache, count, shaders, allocator, made);
}

static int wait(void *device, const void *semaphores, uint64_t timeout) {
    int outcome = real_wait(device, semaphores, timeout);
    return access("lose-at-wait", F_OK) ? outcome : DEVICE_LOST;
}

static void *lookup(void *device, const char *name) {
    void *real = real_lookup(device, name);
    if (!strcmp(name, "vkAllocateMemory")) return real_allocate = real, allocate;
    if (!strcmp(name, "vkQueueSubmit")) return real_submit = real, submit;
    if (!strcmp(name, "vkCreateComputePipelines")) return real_compile = real, compile;
    if (!strcmp(name, "vkWaitSemaphores")) return real_wait = real, wait;
    return real;
}

static void *exported(const char *name) {
    return dlsym(dlopen(getenv("REAL_DRIVER"), RTLD_NOW), name);
}

int vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    return ((int (*)(uint32_t *))exported(__func__))(version);
}

void *vk_icdGetPhysicalDeviceProcAddr(void *instance, const char *name) {
    return ((void *(*)(void *, const char *))exported(__func__))(instance, name);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    void *real = ((void *(*)(void *, const char *))exported(__func__))(instance, name);
    if (!strcmp(name, "vkGetDeviceProcAddr")) return real_lookup = real, lookup;
    return strncmp(name, "vk_icd", 6) ? real : NULL;
}
