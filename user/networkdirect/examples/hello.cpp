/* A message over NetworkDirect. It talks to itself, and to the C libraries' hello.c.
 *
 *   hello PORT LOCAL              waits for one message at a local IPv4 address, and prints it
 *   hello PORT LOCAL PEER TEXT    sends one from there
 */
#include <networkdirect.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

static IND2Adapter *adapter;
static HANDLE file;
static OVERLAPPED request;
static IND2CompletionQueue *results;
static IND2QueuePair *pair;
static IND2Connector *connector;

static void check(HRESULT status, const char *action)
{
    if (status != ND_SUCCESS) {
        fprintf(stderr, "cannot %s: status %#lx\n", action, status);
        exit(1);
    }
}

/* Only ND_PENDING is followed by a notification. */
static void finish(IND2Overlapped *object, HRESULT status, const char *action)
{
    check(status == ND_PENDING ? object->GetOverlappedResult(&request, TRUE) : status, action);
}

static ND2_RESULT next_result(const char *action)
{
    ND2_RESULT result;
    while (results->GetResults(&result, 1) == 0)
        finish(results, results->Notify(ND_CQ_NOTIFY_ANY, &request), "wait for a result");
    check(result.Status, action);
    return result;
}

static sockaddr_in address_of(const char *host, int port)
{
    sockaddr_in address = {};
    address.sin_family = AF_INET;
    address.sin_port = htons(u_short(port));
    check(inet_pton(AF_INET, host, &address.sin_addr) == 1 ? ND_SUCCESS : ND_INVALID_ADDRESS, "read the address");
    return address;
}

static void create_objects(const sockaddr_in &local)
{
    check(winverbs::open_adapter((const sockaddr *)&local, sizeof local, &adapter), "find an adapter with the address");
    check(adapter->CreateOverlappedFile(&file), "create a file");
    request.hEvent = CreateEventW(nullptr, FALSE, FALSE, nullptr);
    check(adapter->CreateCompletionQueue(IID_IND2CompletionQueue, file, 2, 0, 0, (void **)&results), "create a queue");
    check(adapter->CreateQueuePair(IID_IND2QueuePair, results, results, nullptr, 1, 1, 1, 1, 256, (void **)&pair),
          "create a queue pair");
    check(adapter->CreateConnector(IID_IND2Connector, file, (void **)&connector), "create a connector");
}

static void receive_one(const sockaddr_in &local)
{
    static char text[256];
    IND2MemoryRegion *region;
    check(adapter->CreateMemoryRegion(IID_IND2MemoryRegion, file, (void **)&region), "create a region");
    finish(region, region->Register(text, sizeof text, ND_MR_FLAG_ALLOW_LOCAL_WRITE, &request), "register memory");
    ND2_SGE buffer = {text, sizeof text, region->GetLocalToken()};
    check(pair->Receive(nullptr, &buffer, 1), "post a receive");

    IND2Listener *listener;
    check(adapter->CreateListener(IID_IND2Listener, file, (void **)&listener), "create a listener");
    check(listener->Bind((const sockaddr *)&local, sizeof local), "bind");
    check(listener->Listen(0), "listen");
    printf("listening on port %d\n", ntohs(local.sin_port));
    fflush(stdout);
    finish(listener, listener->GetConnectionRequest(connector, &request), "wait for a client");
    finish(connector, connector->Accept(pair, 0, 0, nullptr, 0, &request), "accept");
    printf("%.*s\n", int(next_result("receive").BytesTransferred), text);

    finish(region, region->Deregister(&request), "deregister memory");
    region->Release();
    listener->Release();
}

static void send_one(const sockaddr_in &local, const sockaddr_in &peer, char *text)
{
    check(connector->Bind((const sockaddr *)&local, sizeof local), "bind");
    finish(connector, connector->Connect(pair, (const sockaddr *)&peer, sizeof peer, 0, 0, nullptr, 0, &request), "connect");
    finish(connector, connector->CompleteConnect(&request), "complete the connection");
    /* Inline data needs no registered memory. */
    ND2_SGE message = {text, ULONG(strlen(text)), 0};
    check(pair->Send(nullptr, &message, 1, ND_OP_FLAG_INLINE), "post a send");
    next_result("send");
}

int main(int count, char **words)
{
    if (count != 3 && count != 5)
        return fprintf(stderr, "usage: hello PORT LOCAL [PEER TEXT]\n"), 2;
    WSADATA winsock;
    check(WSAStartup(MAKEWORD(2, 2), &winsock), "start Winsock");
    int port = atoi(words[1]);
    create_objects(address_of(words[2], 0));
    if (count == 3)
        receive_one(address_of(words[2], port));
    else
        send_one(address_of(words[2], 0), address_of(words[3], port), words[4]);

    finish(connector, connector->Disconnect(&request), "disconnect");
    connector->Release();
    pair->Release();
    results->Release();
    CloseHandle(request.hEvent);
    CloseHandle(file);
    adapter->Release();
    return 0;
}
