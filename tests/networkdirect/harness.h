/* The scenarios of the NetworkDirect provider. They find it through the Winsock catalog, and call it
 * through the C++ header, as a program does. */
#pragma once

#include <networkdirect.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

enum { PATIENCE_MS = 60000, MEMORY = 1 << 18, DEPTH = 16 };
constexpr ULONG ALL_RIGHTS = ND_MR_FLAG_ALLOW_REMOTE_READ | ND_MR_FLAG_ALLOW_REMOTE_WRITE;
constexpr ULONG_PTR PORT_KEY = 0x4791;

/* An ASKED scenario runs only by name. */
enum Scope { ALWAYS, ASKED };
bool add_scenario(const char *name, Scope scope, void (*run)());
#define SCENARIO(scope, name) \
    static void name(); \
    static bool added_##name = add_scenario(#name, scope, name); \
    static void name()

void check_equal(long long found, long long wanted, const char *text, const char *file, int line);
#define EQUAL(found, wanted) check_equal((long long)(found), (long long)(wanted), #found, __FILE__, __LINE__)
#define HOLDS(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, ND_SUCCESS)

/* Owns one reference. */
template <class T> struct Com {
    T *object = nullptr;
    Com() = default;
    Com(Com &&other) : object(other.object) { other.object = nullptr; }
    Com &operator=(Com &&other) { return release(), object = other.object, other.object = nullptr, *this; }
    ~Com() { release(); }
    void release() { object = (object && object->Release(), nullptr); }
    void **out() { return release(), (void **)&object; }
    T *operator->() const { return object; }
    operator T *() const { return object; }
};

struct Address {
    sockaddr_storage storage = {};
    ULONG size = sizeof storage;
    Address() = default;
    Address(const char *ip, int port = 0);
    Address at(int port) const;
    int port() const { return ntohs(((const sockaddr_in *)&storage)->sin_port); }
    bool operator==(const Address &other) const { return size == other.size && !memcmp(&storage, &other.storage, size); }
    operator sockaddr *() const { return (sockaddr *)&storage; }
};

/* The local address of the run, and the argument that follows an ASKED scenario's name. */
extern Address host;
extern const char *host_text, *argument;
/* Each scenario gets new ones. */
extern Com<IND2Provider> provider;
extern Com<IND2Adapter> adapter;
extern HANDLE file;
extern ND2_ADAPTER_INFO limits;

/* An OVERLAPPED with an event. */
struct Request : OVERLAPPED {
    Request() : OVERLAPPED() { hEvent = CreateEventW(nullptr, TRUE, FALSE, nullptr); }
    Request(const Request &) = delete;
    ~Request() { CloseHandle(hEvent); }
    bool is_pending() const { return !HasOverlappedIoCompleted(this); }
    /* Waits for the event, and returns the result. */
    HRESULT end();
    /* The same, unless the call that has started it has returned its result already. */
    HRESULT end(HRESULT started) { return started == ND_PENDING ? end() : started; }
};

/* MEMORY zeroed bytes of a section, since Wine can share no other memory with a driver. */
char *new_memory();
Com<IND2CompletionQueue> new_queue(ULONG depth = 4 * DEPTH);
Com<IND2MemoryRegion> new_region();
Com<IND2MemoryRegion> registered(void *memory, SIZE_T length, ULONG flags);
Com<IND2MemoryWindow> new_window();
Com<IND2SharedReceiveQueue> new_shared_queue(ULONG depth, ULONG threshold);
Com<IND2Connector> new_connector();
Com<IND2Listener> new_listener();
Com<IND2Adapter> another_adapter();
/* Binds `file` to a new completion port. */
HANDLE bind_port();
/* The OVERLAPPED of the next packet, or null. It checks whether the packet reports a success. */
OVERLAPPED *next_packet(HANDLE port, bool succeeds, DWORD milliseconds = PATIENCE_MS);

struct Listening {
    Com<IND2Listener> listener = new_listener();
    Address address;
    explicit Listening(const Address &local = host, ULONG backlog = 0);
};

/* One end, with its own memory and completion queue. Its queue pair's context is its memory. */
struct End {
    char *memory = new_memory();
    Com<IND2MemoryRegion> region = registered(memory, MEMORY, ALL_RIGHTS);
    Com<IND2CompletionQueue> queue;
    Com<IND2QueuePair> pair;
    Com<IND2Connector> connector = new_connector();
    /* For the connector. */
    Request request;

    explicit End(IND2SharedReceiveQueue *shared = nullptr, ULONG queue_depth = 4 * DEPTH);
    ~End() { connector.release(); }
    ND2_SGE piece(size_t offset, ULONG length) const { return {memory + offset, length, region->GetLocalToken()}; }
    UINT64 address(size_t offset = 0) const { return UINT64(memory + offset); }
    HRESULT send(ULONG length, ULONG flags = 0, size_t context = 0);
    HRESULT receive(ULONG length, size_t context = 0);
    HRESULT start_connect(const Address &peer, const void *data = nullptr, ULONG size = 0, ULONG reads = 4);
    HRESULT start_accept(const void *data = nullptr, ULONG size = 0, ULONG reads = 4);
    ND2_RESULT next();
    /* The next result, which must have this type and status. */
    ND2_RESULT expect(ND2_REQUEST_TYPE type, HRESULT status = ND_SUCCESS);
    bool is_quiet();
};

/* These take a connection step by step: the request has come, the reply has come, it is established. */
void take_request(Listening &listening, End &server);
void reach_request(Listening &listening, End &client, End &server);
void reach_reply(Listening &listening, End &client, End &server);
void join(End &client, End &server);

struct Joined {
    End a, b;
    Joined() { join(a, b); }
};

void fill(char *bytes, size_t length, int seed);
