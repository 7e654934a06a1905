/* Reads rows of time, qpos and qvel, and writes the health and the control of each. Even rows are
 * replans, and odd ones feedbacks. Its own input and output allocate nothing. With an argument, it
 * only creates and destroys the controller. It exits with 3 if there is none. */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "robot.h"

int main(int argc, char **argv) {
    (void)argv;
    robot_controller *controller = robot_create_with_threads(2);
    if (!controller) return 3;
    robot_state state = {0};
    double row[1 + ROBOT_NU], gravity[3];
    for (int k = 0; argc == 1 && read(0, &state, 8 * (1 + ROBOT_NQ + ROBOT_NV)) > 0; k++) {
        row[0] = (k % 2 ? robot_feedback : robot_replan)(controller, &state, row + 1);
        if (write(1, row, sizeof row) < 0) return 1;
        if (robot_get(controller, "gravity", gravity, 3)) return 1;
        if (robot_set(controller, "gravity", gravity, 3)) return 1;
    }
    robot_reset(controller);
    robot_destroy(controller);
    return 0;
}
