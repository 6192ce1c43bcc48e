// The stand-ins read their settings from STAND_IN_* variables. The defaults are a healthy L40S.
// The driver's version, its CUDA, the idle throttle bit and the unsupported counter are as in tests/fixtures/recorded.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *text(const char *name, const char *usual) {
  char variable[64];
  snprintf(variable, sizeof variable, "STAND_IN_%s", name);
  return getenv(variable) ?: usual;
}

static int number(const char *name, int usual) { return text(name, NULL) ? atoi(text(name, NULL)) : usual; }
// Slurm's nodes share one environment, so a fault can name the node that has it.
static const char *node() { return getenv("SLURMD_NODENAME") ?: ""; }
static bool fault(const char *name) { return !strcmp(text("FAULT", ""), name) && !strcmp(text("FAULTY_NODE", node()), node()); }
