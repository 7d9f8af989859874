/* Peers in other processes: one that is killed, and rping of librdmacm. */
#include "harness.h"

enum { RPING_PORT = 7174, RPING_ROUNDS = 10, RPING_BYTES = 5000 };

static void connect_to(End &end, const Address &peer)
{
    OK(end.request.end(end.start_connect(peer)));
    OK(end.request.end(end.connector->CompleteConnect(&end.request)));
}

static void accept_from(Listening &listening, End &end)
{
    take_request(listening, end);
    OK(end.request.end(end.start_accept()));
}

/* The argument is a port. */
SCENARIO(ASKED, a_child_sends_and_stays)
{
    End end;
    connect_to(end, host.at(atoi(argument)));
    fill(end.memory, 100000, 6);
    OK(end.send(100000));
    Sleep(PATIENCE_MS);
}

SCENARIO(ALWAYS, a_peer_that_is_killed_has_disconnected)
{
    Listening listening;
    End end;
    char program[MAX_PATH], line[2 * MAX_PATH];
    STARTUPINFOA startup = {};
    PROCESS_INFORMATION child;
    startup.cb = sizeof startup;
    GetModuleFileNameA(nullptr, program, sizeof program);
    snprintf(line, sizeof line, "scenarios %s a_child_sends_and_stays %d", host_text, listening.address.port());
    /* `winverbs run` shows the provider to its own program alone. */
    SetEnvironmentVariableA("SCENARIO_PRELOAD", "winverbs_catalog.dll");
    HOLDS(CreateProcessA(program, line, nullptr, nullptr, FALSE, 0, nullptr, nullptr, &startup, &child));
    OK(end.receive(100000));
    accept_from(listening, end);
    EQUAL(end.expect(Nd2RequestTypeReceive).BytesTransferred, 100000);
    fill(end.memory + 100000, 100000, 6);
    HOLDS(!memcmp(end.memory, end.memory + 100000, 100000));

    EQUAL(end.connector->NotifyDisconnect(&end.request), ND_PENDING);
    HOLDS(TerminateProcess(child.hProcess, 0));
    OK(end.request.end());
    OK(end.request.end(end.connector->Disconnect(&end.request)));
    CloseHandle(child.hProcess), CloseHandle(child.hThread);
}

/* Each of rping's messages names a buffer, in network byte order. A remote token is in that order already. */
struct Advertisement {
    UINT64 address;
    UINT32 token, length;
};

/* Sends one, and waits for the answer, which lands at the start of the memory. */
static void exchange(End &end, Advertisement message, bool is_answered = true)
{
    ND2_SGE piece = {&message, sizeof message, 0};
    if (is_answered)
        OK(end.receive(sizeof message));
    OK(end.pair->Send(nullptr, &piece, 1, ND_OP_FLAG_INLINE));
    for (int results = 1 + is_answered; results > 0; results--)
        OK(end.next().Status);
}

/* The argument is the address of `rping -s`, which reads one buffer and writes it into another. */
SCENARIO(ASKED, rping_client)
{
    End end;
    connect_to(end, Address(argument, RPING_PORT));
    for (int round = 0; round < RPING_ROUNDS; round++) {
        char *source = end.memory + 10000, *sink = end.memory + 20000;
        /* The server writes up to the first zero. */
        for (int at = 0; at < RPING_BYTES - 1; at++)
            source[at] = char('A' + (at + round) % 53);
        for (char *buffer : {source, sink})
            exchange(end, {_byteswap_uint64(UINT64(buffer)), end.region->GetRemoteToken(), htonl(RPING_BYTES)});
        HOLDS(!memcmp(source, sink, RPING_BYTES));
    }
}

/* For `rping -c -V`, which checks what comes back. */
SCENARIO(ASKED, rping_server)
{
    Listening listening(host.at(RPING_PORT));
    End end;
    puts("listening"), fflush(stdout);
    OK(end.receive(sizeof(Advertisement)));
    accept_from(listening, end);
    end.expect(Nd2RequestTypeReceive);
    for (int step = 0; step < 2 * RPING_ROUNDS; step++) {
        Advertisement theirs = *(Advertisement *)end.memory;
        ND2_SGE buffer = end.piece(10000, ntohl(theirs.length));
        auto move = step % 2 ? &IND2QueuePair::Write : &IND2QueuePair::Read;
        OK((end.pair.object->*move)(nullptr, &buffer, 1, _byteswap_uint64(theirs.address), theirs.token, 0));
        end.expect(step % 2 ? Nd2RequestTypeWrite : Nd2RequestTypeRead);
        exchange(end, {}, step < 2 * RPING_ROUNDS - 1);
    }
    OK(end.request.end(end.connector->NotifyDisconnect(&end.request)));
}
