// A robot's driver around a library that was exported with name="robot". MuJoCo is the hardware.
//
//   driver MODEL SECONDS LOG [--patient]
//
// The control thread runs at 500 Hz and never waits. The planning thread replans from the newest
// measurement. With --patient the simulation pauses for a slow replan, as no real robot does.
#include <mujoco/mujoco.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "robot.h"

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr double kControlPeriod = 0.002, kPlanningPeriod = 0.02;  // [s]

// Replace this class with the one that talks to your motors.
class Hardware {
 public:
  explicit Hardware(mjModel* model) : model_(model), data_(mj_makeData(model)) {
    const double home[] = ROBOT_HOME_QPOS;
    std::copy_n(home, ROBOT_NQ, data_->qpos);
  }
  ~Hardware() {
    mj_deleteData(data_);
    mj_deleteModel(model_);
  }

  void read(robot_state& state) const {
    state.time = data_->time;
    std::copy_n(data_->qpos, ROBOT_NQ, state.qpos);
    std::copy_n(data_->qvel, ROBOT_NV, state.qvel);
#if ROBOT_NA
    std::copy_n(data_->act, ROBOT_NA, state.act);
#endif
  }

  void write(const double* ctrl) {
    std::copy_n(ctrl, ROBOT_NU, data_->ctrl);
    const double end = data_->time + kControlPeriod - model_->opt.timestep / 2;
    do mj_step(model_, data_);
    while (data_->time < end);
  }

 private:
  mjModel* model_;
  mjData* data_;
};

class Planner {
 public:
  explicit Planner(robot_controller* controller)
      : controller_(controller), thread_(&Planner::run, this) {}
  ~Planner() {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.join();
  }

  // Hands over a measurement, unless the planner is busy. It does not block.
  bool offer(const robot_state& state) {
    std::unique_lock<std::mutex> lock(mutex_, std::try_to_lock);
    if (!lock || busy_) return false;
    state_ = state;
    busy_ = true;
    lock.unlock();
    wake_.notify_one();
    return true;
  }

  bool busy() const { return busy_; }

 private:
  void run() {
    double unused[ROBOT_NU];  // By now it is old, so the control thread takes the feedback law.
    std::unique_lock<std::mutex> lock(mutex_);
    while (wake_.wait(lock, [&] { return busy_ || stopping_; }), !stopping_) {
      robot_replan(controller_, &state_, unused);
      busy_ = false;
    }
  }

  robot_controller* controller_;
  std::mutex mutex_;
  std::condition_variable wake_;
  robot_state state_{};
  std::atomic<bool> busy_{false};
  bool stopping_ = false;
  std::thread thread_;
};

int main(int argc, char** argv) {
  const bool patient = argc == 5 && !std::strcmp(argv[4], "--patient");
  if (argc != 4 && !patient) return std::fputs("usage: driver MODEL SECONDS LOG [--patient]\n", stderr), 2;
  char error[1000] = "its sizes are not those of the library";
  mjModel* model = mj_loadXML(argv[1], nullptr, error, sizeof error);
  if (!model || model->nq != ROBOT_NQ || model->nv != ROBOT_NV || model->nu != ROBOT_NU ||
      model->na != ROBOT_NA)
    return std::fprintf(stderr, "Cannot use %s: %s\n", argv[1], error), 1;
  Hardware hardware(model);
  std::unique_ptr<robot_controller, decltype(&robot_destroy)> controller(robot_create(), robot_destroy);
  if (!controller) return std::fputs("This processor cannot run the library.\n", stderr), 1;

  // Make the first plan, which takes longest, before the motors are switched on.
  robot_state state{};
  double ctrl[ROBOT_NU];
  hardware.read(state);
  if (robot_replan(controller.get(), &state, ctrl) & (ROBOT_SOLVE_FAILED | ROBOT_BAD_MEASUREMENT))
    return std::fputs("There is no first plan.\n", stderr), 1;

  const double duration = std::atof(argv[2]);
  std::vector<robot_state> log;
  log.reserve(static_cast<size_t>(std::max(duration, 0.0) / kControlPeriod) + 2);
  Planner planner(controller.get());
  int health = 0, replans = 0;
  double offered = 0, slowest = 0;
  const auto start = Clock::now();
  for (; state.time < duration; hardware.read(state)) {
    std::this_thread::sleep_until(start + Seconds(state.time));
    const auto began = Clock::now();
    health |= robot_feedback(controller.get(), &state, ctrl);
    slowest = std::max(slowest, Seconds(Clock::now() - began).count());
    if (health & ROBOT_STALE_PLAN) break;  // A real driver would go to a safe mode here.
    hardware.write(ctrl);
    log.push_back(state);

    if (state.time - offered > kPlanningPeriod - kControlPeriod / 2) {
      while (patient && planner.busy()) std::this_thread::sleep_for(Seconds(1e-4));
      if (planner.offer(state)) offered = state.time, replans++;
    }
  }
  std::printf("%.2f s, %d replans, slowest feedback %.0f us, health %d\n", state.time, replans,
              1e6 * slowest, health);

  std::FILE* file = std::fopen(argv[3], "w");
  if (!file) return std::perror(argv[3]), 1;
  for (const robot_state& row : log) {
    std::fprintf(file, "%.17g", row.time);
    for (double x : row.qpos) std::fprintf(file, ",%.17g", x);
    for (double x : row.qvel) std::fprintf(file, ",%.17g", x);
    std::fputc('\n', file);
  }
  return std::fclose(file) != 0 || state.time < duration;
}
