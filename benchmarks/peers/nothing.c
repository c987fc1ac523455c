// An HTTP server that does nothing: it skips each request's body, and sends a fixed answer. Its argument is the port.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

static const char ANSWER[] = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}";
static char buffer[1 << 20];
static long unread[1 << 16];  // the bytes still to come of each connection's request

// A request's head arrives in one piece, since the load is on loopback and waits for each answer.
static void serve(int connection) {
  long count = read(connection, buffer, sizeof buffer - 1);
  buffer[count > 0 ? count : 0] = 0;
  if (count > 0 && !unread[connection]) {
    char *body = strstr(buffer, "\r\n\r\n"), *length = strcasestr(buffer, "content-length:");
    unread[connection] = body && length ? body + 4 - buffer + atol(length + 15) : count;
  }
  if (count <= 0) {
    unread[connection] = 0;
    close(connection);
  } else if (!(unread[connection] -= count)) {
    send(connection, ANSWER, sizeof ANSWER - 1, MSG_NOSIGNAL);
  }
}

static void watch(int poll, int socket) {
  epoll_ctl(poll, EPOLL_CTL_ADD, socket, &(struct epoll_event){EPOLLIN, {.fd = socket}});
}

int main(int count, char **arguments) {
  if (count != 2) return 2;
  struct sockaddr_in address = {AF_INET, htons(atoi(arguments[1])), {htonl(INADDR_LOOPBACK)}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), poll = epoll_create1(0);
  if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1024)) return 1;
  watch(poll, listener);
  for (struct epoll_event events[256];;) {
    for (int at = 0, ready = epoll_wait(poll, events, 256, -1); at < ready; at++) {
      if (events[at].data.fd == listener) watch(poll, accept(listener, 0, 0));
      else serve(events[at].data.fd);
    }
  }
}
