/* PID 1 of a pod or of a machine: it waits, and lets the kernel reap orphans. */
#include <signal.h>
#include <unistd.h>

static void quit(int number) { _exit(0); }

int main(int count, char **arguments) {
  if (count > 1) return 0; /* kubeadm runs it with -v */
  signal(SIGTERM, quit);
  signal(SIGINT, quit);
  signal(SIGCHLD, SIG_IGN);
  for (;;) pause();
}
