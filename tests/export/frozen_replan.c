/* Freezes a replanning thread at arbitrary points, with a signal whose handler waits. Meanwhile
 * feedback and set must still return, and feedback must give what one whole plan gives. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

#include "robot.h"

static atomic_int frozen, stopping, replanning, replans;

static void freeze(int signal) {
    (void)signal;
    for (frozen = 1; frozen;) sched_yield();
}

static void *plan(void *controller) {
    robot_state state = {.qpos = ROBOT_HOME_QPOS};
    double ctrl[ROBOT_NU];
    for (; !stopping; replans++) {
        state.time = 1e-7 * replans;
        replanning = 1;
        robot_replan(controller, &state, ctrl);
        replanning = 0;
    }
    return NULL;
}

int main(void) {
    alarm(120); /* A feedback that waited would wait for ever. */
    robot_controller *controller = robot_create();
    struct sigaction action = {.sa_handler = freeze};
    sigaction(SIGUSR1, &action, NULL);
    pthread_t planner;
    pthread_create(&planner, NULL, plan, controller);
    while (replans < 50) sched_yield();

    robot_state state = {.qpos = ROBOT_HOME_QPOS};
    int inside = 0, health = 0;
    double first[ROBOT_NU], ctrl[ROBOT_NU], spread = 0, gravity[3];
    robot_get(controller, "gravity", gravity, 3);
    for (int k = 0; k < 200; k++) {
        nanosleep(&(struct timespec){.tv_nsec = 5000 * (k % 40)}, NULL);
        pthread_kill(planner, SIGUSR1);
        while (!frozen) sched_yield();
        inside += replanning;
        state.time = 1e-7 * replans;
        for (int j = 0; j < 4; j++) {
            health |= robot_feedback(controller, &state, j ? ctrl : first);
            health |= robot_set(controller, "gravity", gravity, 3);
            if (j) spread = fmax(spread, fabs(ctrl[0] - first[0]));
        }
        frozen = 0;
    }
    stopping = 1;
    pthread_join(planner, NULL);
    robot_destroy(controller);
    printf("%d %d %g\n", inside, health, spread);
    return 0;
}
