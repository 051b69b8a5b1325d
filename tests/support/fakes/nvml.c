/* A fake for libnvidia-ml.so.1, written from nvml.h. It reads the files of programs/pretend_gpu_task.py.
 * With PRETEND_HOST_PIDS set, it gives process ids of another namespace, as older drivers do in a container. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_FOUND = 6, INSUFFICIENT_SIZE, VERSION_MISMATCH = 25 };
enum { ROWS = 64, CARD_MEGABYTES = 80000, RESERVED_MEGABYTES = 500 };

typedef struct { int pid, megabytes, busy; } Row;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;
typedef struct { unsigned pid; unsigned long long bytes; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned gpu, memory; } Utilization;

static int is_initialized;
static char cards[10];

static int read_rows(char *card, Row *live) {
    char path[4096];
    Row row;
    int count = 0;
    snprintf(path, sizeof path, "%s/%d", getenv("PRETEND_GPUS"), (int)(card - cards));
    FILE *file = fopen(path, "rb");
    while (file && fread(&row, sizeof row, 1, file)) {
        snprintf(path, sizeof path, "/proc/%d", row.pid);
        if (row.pid && !access(path, F_OK)) live[count++] = row;
    }
    if (file) fclose(file);
    return count;
}

int nvmlInitWithFlags(unsigned flags) {
    is_initialized = !flags;
    return flags ? INVALID_ARGUMENT : SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, char **card) {
    if (!is_initialized) return UNINITIALIZED;
    if (strncmp(uuid, "GPU-", 4) || uuid[4] < '0' || uuid[4] > '9') return NOT_FOUND;
    *card = cards + uuid[4] - '0';
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(char *card, Memory *memory) {
    Row rows[ROWS];
    if (memory->version != (sizeof *memory | 2 << 24)) return VERSION_MISMATCH;
    memory->used = 0;
    for (int at = read_rows(card, rows); at--;) memory->used += (unsigned long long)rows[at].megabytes << 20;
    memory->reserved = (unsigned long long)RESERVED_MEGABYTES << 20;
    memory->total = ((unsigned long long)CARD_MEGABYTES << 20) + memory->reserved;
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(char *card, Utilization *rates) {
    Row rows[ROWS];
    unsigned busy = 0;
    for (int at = read_rows(card, rows); at--;) busy += rows[at].busy;
    *rates = (Utilization){busy > 100 ? 100 : busy, 0};
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(char *card, unsigned *count, Process *processes) {
    Row rows[ROWS];
    unsigned room = *count, offset = getenv("PRETEND_HOST_PIDS") ? 1 << 23 : 0;
    *count = read_rows(card, rows);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned at = 0; at < *count; at++)
        processes[at] = (Process){rows[at].pid + offset, (unsigned long long)rows[at].megabytes << 20, -1, -1};
    return SUCCESS;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(char *card, unsigned *count, Process *processes) {
    *count = 0;
    return SUCCESS;
}
