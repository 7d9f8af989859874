/* scenarios ADDRESS [NAME [ARGUMENT]]. It first loads the DLL that SCENARIO_PRELOAD names, if there is one. */
#include "harness.h"

Address host;
const char *host_text, *argument;
Com<IND2Provider> provider;
Com<IND2Adapter> adapter;
HANDLE file;
ND2_ADAPTER_INFO limits;

static struct { const char *name; Scope scope; void (*run)(); } scenarios[100];
static int scenario_count;
static const char *running = "start";

enum { BLOCKS = 32 };
static char *section;
static int blocks_used;

bool add_scenario(const char *name, Scope scope, void (*run)())
{
    HOLDS(scenario_count < 100);
    scenarios[scenario_count++] = {name, scope, run};
    return true;
}

void check_equal(long long found, long long wanted, const char *text, const char *source, int line)
{
    if (found != wanted) {
        fprintf(stderr, "%s, %s:%d: %s is %#lx, not %#lx\n", running, source, line, text, ULONG(found), ULONG(wanted));
        fflush(nullptr);
        TerminateProcess(GetCurrentProcess(), 1);
    }
}

Address::Address(const char *ip, int port)
{
    addrinfo hints = {}, *found;
    hints.ai_flags = AI_NUMERICHOST;
    OK(getaddrinfo(ip, nullptr, &hints, &found));
    memcpy(&storage, found->ai_addr, size = ULONG(found->ai_addrlen));
    freeaddrinfo(found);
    *this = at(port);
}

Address Address::at(int port) const
{
    Address other = *this;
    ((sockaddr_in *)&other.storage)->sin_port = htons(u_short(port));
    return other;
}

HRESULT Request::end()
{
    EQUAL(WaitForSingleObject(hEvent, PATIENCE_MS), WAIT_OBJECT_0);
    return HRESULT(Internal);
}

char *new_memory() { return (char *)memset(section + blocks_used++ % BLOCKS * size_t(MEMORY), 0, MEMORY); }

void fill(char *bytes, size_t length, int seed)
{
    for (size_t at = 0; at < length; at++)
        bytes[at] = char(seed + at * 7 + at / 251);
}

#define MAKE(Interface, Method, ...) \
    Com<Interface> made; \
    OK(adapter->Method(IID_##Interface, ##__VA_ARGS__, made.out())); \
    return made

Com<IND2CompletionQueue> new_queue(ULONG depth) { MAKE(IND2CompletionQueue, CreateCompletionQueue, file, depth, 0, 0); }
Com<IND2MemoryRegion> new_region() { MAKE(IND2MemoryRegion, CreateMemoryRegion, file); }
Com<IND2MemoryWindow> new_window() { MAKE(IND2MemoryWindow, CreateMemoryWindow); }
Com<IND2Connector> new_connector() { MAKE(IND2Connector, CreateConnector, file); }
Com<IND2Listener> new_listener() { MAKE(IND2Listener, CreateListener, file); }

Com<IND2SharedReceiveQueue> new_shared_queue(ULONG depth, ULONG threshold)
{
    MAKE(IND2SharedReceiveQueue, CreateSharedReceiveQueue, file, depth, 2, threshold, 0, 0);
}

Com<IND2Adapter> another_adapter()
{
    Com<IND2Adapter> other;
    OK(provider->OpenAdapter(IID_IND2Adapter, limits.AdapterId, other.out()));
    return other;
}

Com<IND2MemoryRegion> registered(void *memory, SIZE_T length, ULONG flags)
{
    Request request;
    auto region = new_region();
    OK(request.end(region->Register(memory, length, flags, &request)));
    return region;
}

HANDLE bind_port()
{
    HANDLE port = CreateIoCompletionPort(file, nullptr, PORT_KEY, 0);
    HOLDS(port);
    return port;
}

OVERLAPPED *next_packet(HANDLE port, bool succeeds, DWORD milliseconds)
{
    OVERLAPPED *request;
    ULONG_PTR key;
    DWORD bytes;
    bool has_succeeded = GetQueuedCompletionStatus(port, &bytes, &key, &request, milliseconds);
    if (request) {
        EQUAL(has_succeeded, succeeds);
        EQUAL(key, PORT_KEY);
    }
    return request;
}

Listening::Listening(const Address &local, ULONG backlog)
{
    OK(listener->Bind(local, local.size));
    OK(listener->Listen(backlog));
    OK(listener->GetLocalAddress(address, &address.size));
}

End::End(IND2SharedReceiveQueue *shared, ULONG queue_depth) : queue(new_queue(queue_depth))
{
    OK(shared ? adapter->CreateQueuePairWithSrq(IID_IND2QueuePair, queue, queue, shared, memory, DEPTH, 8, 128, pair.out())
              : adapter->CreateQueuePair(IID_IND2QueuePair, queue, queue, memory, DEPTH, DEPTH, 2, 8, 128, pair.out()));
}

HRESULT End::send(ULONG length, ULONG flags, size_t context)
{
    ND2_SGE message = piece(0, length);
    return pair->Send((void *)context, &message, 1, flags);
}

HRESULT End::receive(ULONG length, size_t context)
{
    ND2_SGE buffer = piece(0, length);
    return pair->Receive((void *)context, &buffer, 1);
}

HRESULT End::start_connect(const Address &peer, const void *data, ULONG size, ULONG reads)
{
    return connector->Connect(pair, peer, peer.size, reads, reads, data, size, &request);
}

HRESULT End::start_accept(const void *data, ULONG size, ULONG reads)
{
    return connector->Accept(pair, reads, reads, data, size, &request);
}

ND2_RESULT End::next()
{
    ND2_RESULT result;
    for (ULONGLONG end = GetTickCount64() + PATIENCE_MS; !queue->GetResults(&result, 1); SwitchToThread())
        HOLDS(GetTickCount64() < end);
    return result;
}

ND2_RESULT End::expect(ND2_REQUEST_TYPE type, HRESULT status)
{
    ND2_RESULT result = next();
    EQUAL(result.Status, status);
    EQUAL(result.RequestType, type);
    EQUAL(result.QueuePairContext, memory);
    return result;
}

bool End::is_quiet()
{
    ND2_RESULT result;
    return queue->GetResults(&result, 1) == 0;
}

void take_request(Listening &listening, End &server)
{
    OK(server.request.end(listening.listener->GetConnectionRequest(server.connector, &server.request)));
}

void reach_request(Listening &listening, End &client, End &server)
{
    EQUAL(client.start_connect(listening.address), ND_PENDING);
    take_request(listening, server);
}

void reach_reply(Listening &listening, End &client, End &server)
{
    reach_request(listening, client, server);
    EQUAL(server.start_accept(), ND_PENDING);
    OK(client.request.end());
}

void join(End &client, End &server)
{
    Listening listening;
    reach_reply(listening, client, server);
    OK(client.request.end(client.connector->CompleteConnect(&client.request)));
    OK(server.request.end());
}

/* Afterwards no object of the provider's may be left. */
static void run(void (*scenario)())
{
    ULONG size = sizeof limits;
    provider.object = winverbs::find_provider(host, host.size, &limits.AdapterId);
    HOLDS(provider);
    adapter = another_adapter();
    limits.InfoVersion = ND_VERSION_2;
    OK(adapter->Query(&limits, &size));
    OK(adapter->CreateOverlappedFile(&file));
    auto can_unload = (HRESULT(WINAPI *)())(void (*)())GetProcAddress(GetModuleHandleA("winverbs_networkdirect.dll"), "DllCanUnloadNow");
    HOLDS(can_unload);
    EQUAL(can_unload(), S_FALSE);

    scenario();

    if (file)
        CloseHandle(file);
    adapter.release();
    provider.release();
    for (ULONGLONG end = GetTickCount64() + PATIENCE_MS; can_unload() != S_OK; Sleep(1))
        HOLDS(GetTickCount64() < end);
}

int main(int count, char **words)
{
    WSADATA winsock;
    HOLDS(count >= 2);
    OK(WSAStartup(MAKEWORD(2, 2), &winsock));
    if (const char *library = getenv("SCENARIO_PRELOAD"))
        LoadLibraryA(library);
    host = Address(host_text = words[1]);
    argument = count > 3 ? words[3] : "";
    HANDLE mapping = CreateFileMappingW(INVALID_HANDLE_VALUE, nullptr, PAGE_READWRITE, 0, BLOCKS * MEMORY, nullptr);
    HOLDS(section = (char *)MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, 0));

    int passed = 0;
    for (int index = 0; index < scenario_count; index++) {
        if (count > 2 ? strcmp(words[2], scenarios[index].name) != 0 : scenarios[index].scope == ASKED)
            continue;
        running = scenarios[index].name;
        run(scenarios[index].run);
        passed++;
    }
    HOLDS(passed > 0);
    printf("  %s: %d passed at %s\n", count > 2 ? words[2] : "scenarios", passed, host_text);
    return 0;
}
