// Preloaded into Debian's adbd, which would otherwise listen on every interface and on vsock.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

int __system_property_set(const char *, const char *);

__attribute__((constructor)) static void keep_to_loopback(void) {
  __system_property_set("service.adb.listen_addrs", "tcp:localhost:5555");
}

// adbd takes a stale errno for a failure.
int listen(int socket, int backlog) {
  int (*real)(int, int) = dlsym(RTLD_NEXT, "listen");
  int result = real(socket, backlog);
  if (result == 0) errno = 0;
  return result;
}
