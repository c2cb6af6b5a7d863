/* The rank that binds the job's abstract socket creates an anonymous region, and a thread passes its
 * descriptor to the others. The kernel removes both, whenever and however the job ends. Unlike a path
 * in /proc, this also works between ranks in different PID or user namespaces. */
#include "../common.h"
#include "meet.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int listener = -1, region_fd;
static pthread_t server;

/* FNV-1a. */
static uint64_t hash(uint64_t so_far, const char *text)
{
    for (; text && *text; text++)
        so_far = (so_far ^ (unsigned char)*text) * 0x100000001b3;
    return so_far;
}

/* mpirun's random key tells apart jobs whose containers give them the same ids. */
static struct sockaddr_un job_address(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t place = hash(hash(0xcbf29ce484222325, opal_process_info.nodename), opal_process_info.job_session_dir);
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "pinpool-%" PRIx32 "-%" PRIx64, OPAL_PROC_MY_NAME.jobid,
             hash(place, getenv("OMPI_MCA_orte_precondition_transports")));
    return address;
}

/* An abstract socket has no permissions, so each end checks the other. */
static bool is_same_user(int line)
{
    struct ucred other;
    socklen_t size = sizeof other;
    return !getsockopt(line, SOL_SOCKET, SO_PEERCRED, &other, &size) && other.uid == geteuid();
}

/* A message of one byte, with room for one descriptor. */
struct envelope {
    struct msghdr header;
    struct iovec part;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static struct msghdr *prepare(struct envelope *envelope)
{
    *envelope = (struct envelope){
        .header = {.msg_iov = &envelope->part, .msg_iovlen = 1, .msg_control = envelope->control,
                   .msg_controllen = sizeof envelope->control},
        .part = {&envelope->byte, 1},
    };
    return &envelope->header;
}

static bool give_descriptor(int line, int fd)
{
    struct envelope envelope;
    struct msghdr *message = prepare(&envelope);
    struct cmsghdr *rights = CMSG_FIRSTHDR(message);
    *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    return sendmsg(line, message, MSG_NOSIGNAL) == 1;
}

static int take_descriptor(int line)
{
    struct envelope envelope;
    struct msghdr *message = prepare(&envelope);
    int fd = -1;
    if (TEMP_FAILURE_RETRY(recvmsg(line, message, MSG_CMSG_CLOEXEC)) == 1 && CMSG_FIRSTHDR(message))
        memcpy(&fd, CMSG_DATA(CMSG_FIRSTHDR(message)), sizeof fd);
    return fd;
}

static void *serve(void *unused)
{
    for (int left = opal_process_info.num_local_peers; left > 0;) {
        int line = TEMP_FAILURE_RETRY(accept4(listener, NULL, NULL, SOCK_CLOEXEC));
        if (line < 0) {
            /* EINVAL comes from meet_end. After anything else the others would wait for ever. */
            if (errno == EINVAL)
                break;
            SAY("btl", "cannot pass the region to another rank: %s", strerror(errno));
            exit(EXIT_FAILURE);
        }
        left -= is_same_user(line) && give_descriptor(line, region_fd);
        close(line);
    }
    return NULL;
}

/* The thread takes none of the program's signals. */
static int start_server(void)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int cause = pthread_create(&server, NULL, serve, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return cause;
}

static pinpool_region *create_and_offer(int line, const pinpool_region_options *options)
{
    pinpool_region *region;
    pinpool_error error;
    if (pinpool_region_create(options, &region, &error) || pinpool_region_fd(region, &region_fd, &error)) {
        SAY("btl", "%s. See btl_pinpool_region_size", error.message);
    } else {
        listener = line;
        int cause = start_server();
        if (!cause)
            return region;
        listener = -1;
        SAY("btl", "cannot start the thread that shares the region: %s", strerror(cause));
    }
    pinpool_destroy(region, NULL);
    close(line);
    return NULL;
}

static pinpool_region *fetch(int line)
{
    pinpool_region *region = NULL;
    pinpool_error error;
    int fd = -1;
    if (!is_same_user(line))
        SAY("btl", "another user holds the job's socket");
    else if ((fd = take_descriptor(line)) < 0)
        SAY("btl", "the rank that was to create the region has failed");
    else if (pinpool_region_open_fd(fd, &region, &error))
        SAY("btl", "%s", error.message);
    if (fd >= 0)
        close(fd);
    close(line);
    return region;
}

pinpool_region *meet(const pinpool_region_options *options)
{
    struct sockaddr_un address = job_address();
    socklen_t size = offsetof(struct sockaddr_un, sun_path) + 1 + strlen(address.sun_path + 1);
    int cause = 0;
    /* A connection is refused between another rank's bind and its listen. */
    for (int milliseconds = 0; milliseconds < 60000; milliseconds++) {
        int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (line < 0) {
            cause = errno;
            break;
        }
        if (!bind(line, (struct sockaddr *)&address, size) && !listen(line, SOMAXCONN))
            return create_and_offer(line, options);
        if (errno == EADDRINUSE && !connect(line, (struct sockaddr *)&address, size))
            return fetch(line);
        cause = errno;
        close(line);
        if (cause != ECONNREFUSED && cause != EINTR)
            break;
        usleep(1000);
    }
    SAY("btl", "cannot reach the other ranks through a Unix socket: %s", strerror(cause));
    return NULL;
}

void meet_end(void)
{
    if (listener < 0)
        return;
    shutdown(listener, SHUT_RDWR);
    pthread_join(server, NULL);
    close(listener);
    listener = -1;
}
