/* Replays recorded states through the library "go2", and prints its times [s] and memory [kB].
 * The file has rows of time, qpos and qvel. Every tenth is a replan, and the others are feedbacks. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "go2.h"

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + 1e-9 * t.tv_nsec;
}

int main(int argc, char **argv) {
    go2_controller *controller = go2_create();
    FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
    if (!controller || !file) return 1;
    go2_state state = {0};
    double ctrl[GO2_NU];
    for (int k = 0; fread(&state, sizeof(double), 1 + GO2_NQ + GO2_NV, file); k++) {
        double began = now();
        int health = k % 10 ? go2_feedback(controller, &state, ctrl) : go2_replan(controller, &state, ctrl);
        double ended = now();
        printf("%.9f %.9f %d", began, ended, health);
        for (int j = 0; j < GO2_NU; j++) printf(" %.17g", ctrl[j]);
        putchar('\n');
    }
    char line[256];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (!strncmp(line, "VmHWM:", 6)) printf("%ld\n", atol(line + 6));
    go2_destroy(controller);
    return 0;
}
