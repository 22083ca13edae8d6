#include "rows.h"

#include <signal.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

// After this exit status, `compare` starts another process for the rest of the job.
constexpr int kGaveUp = 3;

static int output = STDOUT_FILENO;
// The running case's key and the GPU's name. They are plain arrays because signal handlers read them.
static char running[256], gpu_name[256];

// This calls only functions that are safe in a signal handler.
static void print_row(const char* times, const char* status) {
  char row[1024] = "";
  for (const char* part : std::initializer_list<const char*>{running, ",", times, ",", status, ",", gpu_name, "\n"})
    strcat(row, part);
  if (write(output, row, strlen(row)) < 0) _exit(1);
}

void start_rows(std::string const& gpu) {
  snprintf(gpu_name, sizeof gpu_name, "%s", gpu.c_str());
  // The peers log to standard output, so the rows keep a copy of it, and all else goes to standard error.
  output = dup(STDOUT_FILENO);
  dup2(STDERR_FILENO, STDOUT_FILENO);
  signal(SIGALRM, [](int) { give_up("hang"); });
  for (int crash : {SIGABRT, SIGBUS, SIGFPE, SIGSEGV}) signal(crash, [](int) { give_up("crash"); });
}

void begin_case(std::string const& key, unsigned seconds) {
  alarm(seconds);
  snprintf(running, sizeof running, "%s", key.c_str());
}

void print_case(double us, double spread, std::string const& status) {
  char times[64];
  snprintf(times, sizeof times, "%.3f,%.3f", us, spread);
  print_row(times, status.c_str());
}

// This ends the process, because nothing else stops a kernel that spins.
void give_up(const char* status) {
  if (!*running) _exit(1);
  print_row("0,0", status);
  _exit(kGaveUp);
}

void require(int error, const char* call, const char* file, int line) {
  if (!error) return;
  fprintf(stderr, "%s:%d: %s: error %d\n", file, line, call, error);
  give_up("error");
}
