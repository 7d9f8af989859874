/* Listeners and connectors. */
#include "harness.h"

static constexpr HRESULT ADDRESS_ALREADY_ASSOCIATED = HRESULT(0xC0000238), BAD_NETWORK_NAME = HRESULT(0xC00000CC);

/* No length travels, so the peer's data comes padded with zeros. */
static void check_data(IND2Connector *connector, const char *wanted, ULONG length, ULONG padded)
{
    char data[256], zeros[256] = {};
    ULONG size = 0;
    EQUAL(connector->GetPrivateData(nullptr, &size), ND_BUFFER_OVERFLOW);
    EQUAL(size, padded);
    memset(data, 7, sizeof data);
    EQUAL(connector->GetPrivateData(data, &(size = 2)), ND_BUFFER_OVERFLOW);
    HOLDS(size == padded && !memcmp(data, wanted, 2) && data[2] == 7);
    OK(connector->GetPrivateData(data, &(size = sizeof data)));
    HOLDS(size == padded && !memcmp(data, wanted, length) && !memcmp(data + length, zeros, padded - length));
}

static void check_reads(IND2Connector *connector, ULONG wanted_inbound, ULONG wanted_outbound)
{
    ULONG inbound, outbound;
    OK(connector->GetReadLimits(&inbound, nullptr));
    OK(connector->GetReadLimits(nullptr, &outbound));
    EQUAL(inbound, wanted_inbound);
    EQUAL(outbound, wanted_outbound);
}

static void finish_and_send(End &client, End &server)
{
    OK(client.request.end(client.connector->CompleteConnect(&client.request)));
    OK(server.request.end());
    OK(server.receive(8));
    OK(client.send(8));
    server.expect(Nd2RequestTypeReceive);
    client.expect(Nd2RequestTypeSend);
}

SCENARIO(ALWAYS, each_side_learns_the_others_data_read_limits_and_address)
{
    Listening listening;
    End client, server;
    char data[256];
    fill(data, sizeof data, 1);
    EQUAL(client.connector->Connect(client.pair, listening.address, host.size, 1000, 3, data, limits.MaxCallerData, &client.request), ND_PENDING);
    take_request(listening, server);
    check_data(server.connector, data, limits.MaxCallerData, limits.MaxCallerData);
    check_reads(server.connector, 3, limits.MaxInboundReadLimit);

    EQUAL(server.connector->Accept(server.pair, 1000, 5, data + 9, limits.MaxCalleeData, &server.request), ND_PENDING);
    OK(client.request.end());
    check_data(client.connector, data + 9, limits.MaxCalleeData, limits.MaxCalleeData);
    check_reads(client.connector, 5, 3);
    HOLDS(server.request.is_pending());
    finish_and_send(client, server);

    Address local[2], peer[2], small;
    for (int side = 0; side < 2; side++) {
        IND2Connector *connector = (side ? server : client).connector;
        OK(connector->GetLocalAddress(local[side], &local[side].size));
        OK(connector->GetPeerAddress(peer[side], &peer[side].size));
        EQUAL(connector->GetLocalAddress(small, &(small.size = host.size - 1)), ND_BUFFER_OVERFLOW);
        EQUAL(connector->GetPeerAddress(small, &--small.size), ND_BUFFER_OVERFLOW);
        HOLDS(small.size == host.size && small.storage.ss_family == 0);
    }
    HOLDS(local[0] == peer[1] && local[1] == peer[0] && peer[0] == listening.address);
    HOLDS(local[0].port() != 0 && local[0].at(0) == host);
}

SCENARIO(ALWAYS, a_rejection_carries_data_and_the_client_may_try_again)
{
    Listening listening;
    End client, refuser, server;
    Address local = host.at(7400), seen;
    OK(client.connector->Bind(local, local.size));
    reach_request(listening, client, refuser);
    OK(refuser.connector->Reject("busy", 4));
    EQUAL(client.request.end(), ND_CONNECTION_REFUSED);
    check_data(client.connector, "busy", 4, limits.MaxCalleeData);
    EQUAL(refuser.start_accept(), ND_CONNECTION_INVALID);

    reach_reply(listening, client, server);
    finish_and_send(client, server);
    OK(server.connector->GetPeerAddress(seen, &seen.size));
    HOLDS(seen == local);
}

SCENARIO(ALWAYS, a_client_may_reject_the_reply)
{
    Listening listening;
    End client, server;
    reach_reply(listening, client, server);
    OK(client.connector->Reject("too few reads", 13));
    EQUAL(server.request.end(), ND_CONNECTION_REFUSED);
    check_data(server.connector, "too few reads", 13, limits.MaxCalleeData);
    EQUAL(client.connector->CompleteConnect(&client.request), ND_CONNECTION_INVALID);
}

SCENARIO(ALWAYS, a_port_with_no_listener_refuses_and_leaves_the_queue_pair_as_it_was)
{
    End client, server;
    Address closed = Listening().address;
    OK(client.receive(8));
    EQUAL(client.start_connect(closed), ND_PENDING);
    EQUAL(client.request.end(), ND_CONNECTION_REFUSED);
    HOLDS(client.is_quiet());
    join(client, server);
    OK(server.send(8));
    client.expect(Nd2RequestTypeReceive);
}

/* The two ends share an adapter, whose packets stay in order. So this returns after earlier ones have come. */
static void let_packets_arrive() { Joined(); }

SCENARIO(ALWAYS, a_peer_that_has_given_up_has_aborted)
{
    for (int step = 0; step < 3; step++) {
        Listening listening;
        End client, server;
        (step < 2 ? reach_request : reach_reply)(listening, client, server);
        End &leaver = step < 2 ? client : server;
        OK(leaver.connector->CancelOverlappedRequests());
        EQUAL(leaver.request.end(), ND_CANCELED);
        let_packets_arrive();
        EQUAL(step == 0   ? server.request.end(server.start_accept())
              : step == 1 ? server.connector->Reject(nullptr, 0)
                          : client.request.end(client.connector->CompleteConnect(&client.request)),
              ND_CONNECTION_ABORTED);
    }
}

SCENARIO(ALWAYS, bad_private_data_is_refused_and_spoils_nothing)
{
    Listening listening;
    End client, server;
    char *pages = (char *)VirtualAlloc(nullptr, 8192, MEM_RESERVE, PAGE_NOACCESS);
    char *edge = (char *)VirtualAlloc(pages, 4096, MEM_COMMIT, PAGE_READWRITE) + 4090;
    EQUAL(client.start_connect(listening.address, pages, limits.MaxCallerData + 1), ND_INVALID_BUFFER_SIZE);
    EQUAL(client.start_connect(listening.address, nullptr, 1), ND_ACCESS_VIOLATION);
    EQUAL(client.start_connect(listening.address, edge, 7), ND_ACCESS_VIOLATION);
    reach_request(listening, client, server);
    EQUAL(server.start_accept(pages, limits.MaxCalleeData + 1), ND_INVALID_BUFFER_SIZE);
    EQUAL(server.start_accept(edge, 7), ND_ACCESS_VIOLATION);
    EQUAL(server.connector->Reject(pages, limits.MaxCalleeData + 1), ND_INVALID_BUFFER_SIZE);
    EQUAL(server.connector->Reject(edge, 7), ND_ACCESS_VIOLATION);
    EQUAL(server.start_accept(edge, 6), ND_PENDING);
    OK(client.request.end());
    finish_and_send(client, server);
    VirtualFree(pages, 0, MEM_RELEASE);
}

SCENARIO(ALWAYS, a_connector_that_is_not_connected_says_so)
{
    End end;
    Address address;
    ULONG size = 0;
    EQUAL(end.connector->CompleteConnect(&end.request), ND_CONNECTION_INVALID);
    EQUAL(end.start_accept(), ND_CONNECTION_INVALID);
    EQUAL(end.connector->Reject(nullptr, 0), ND_CONNECTION_INVALID);
    EQUAL(end.connector->GetReadLimits(&size, &size), ND_CONNECTION_INVALID);
    EQUAL(end.connector->GetPrivateData(nullptr, &size), ND_CONNECTION_INVALID);
    EQUAL(end.connector->GetLocalAddress(address, &address.size), ND_CONNECTION_INVALID);
    EQUAL(end.connector->GetPeerAddress(address, &address.size), ND_CONNECTION_INVALID);
    EQUAL(end.connector->NotifyDisconnect(&end.request), ND_CONNECTION_INVALID);
    EQUAL(end.connector->Disconnect(&end.request), ND_CONNECTION_INVALID);
}

SCENARIO(ALWAYS, a_connector_and_a_queue_pair_serve_one_connection)
{
    Joined ends;
    Listening listening;
    End client, server, spare;
    auto connect = [&](IND2Connector *connector, IND2QueuePair *pair) {
        return connector->Connect(pair, listening.address, host.size, 0, 0, nullptr, 0, &spare.request);
    };
    reach_request(listening, client, server);
    EQUAL(connect(spare.connector, ends.a.pair), ND_CONNECTION_ACTIVE);
    EQUAL(connect(spare.connector, client.pair), ND_CONNECTION_ACTIVE);
    EQUAL(connect(ends.a.connector, spare.pair), ND_CONNECTION_ACTIVE);
    EQUAL(connect(client.connector, spare.pair), ND_CONNECTION_ACTIVE);
    EQUAL(server.connector->Accept(ends.b.pair, 0, 0, nullptr, 0, &spare.request), ND_CONNECTION_ACTIVE);
    EQUAL(ends.b.start_accept(), ND_CONNECTION_ACTIVE);
    EQUAL(listening.listener->GetConnectionRequest(ends.b.connector, &spare.request), ND_CONNECTION_ACTIVE);
}

SCENARIO(ALWAYS, an_address_is_bound_once_and_must_be_the_adapters)
{
    Address local = host.at(7401), foreign("203.0.113.9"), found;
    auto listener = new_listener();
    auto connector = new_connector();
    EQUAL(listener->Listen(0), ND_INVALID_DEVICE_STATE);
    EQUAL(listener->GetLocalAddress(found, &found.size), ND_INVALID_DEVICE_STATE);
    EQUAL(listener->Bind(foreign, foreign.size), ND_INVALID_ADDRESS);
    EQUAL(connector->Bind(foreign, foreign.size), ND_INVALID_ADDRESS);
    EQUAL(listener->Bind(local, 4), ND_INVALID_ADDRESS);

    OK(connector->Bind(local, local.size));
    EQUAL(connector->Bind(host, host.size), ADDRESS_ALREADY_ASSOCIATED);
    EQUAL(new_connector()->Bind(local, local.size), ND_SHARING_VIOLATION);
    EQUAL(listener->Bind(local, local.size), ND_SHARING_VIOLATION);
    connector = new_connector();

    Request request;
    OK(listener->Bind(local, local.size));
    EQUAL(listener->Bind(host, host.size), ADDRESS_ALREADY_ASSOCIATED);
    EQUAL(new_listener()->Bind(local, local.size), ND_SHARING_VIOLATION);
    EQUAL(listener->GetLocalAddress(nullptr, &(found.size = 0)), ND_BUFFER_OVERFLOW);
    OK(listener->GetLocalAddress(found, &found.size));
    HOLDS(found == local);
    EQUAL(listener->GetConnectionRequest(connector, &request), ND_INVALID_DEVICE_STATE);
    OK(listener->Listen(~0u));
    EQUAL(listener->Listen(0), ND_INVALID_DEVICE_STATE);

    /* Its port is free at once, even with a request outstanding. */
    EQUAL(listener->GetConnectionRequest(connector, &request), ND_PENDING);
    listener.release();
    EQUAL(request.end(), ND_CANCELED);
    Listening again(local);
}

SCENARIO(ALWAYS, connectors_may_bind_their_listeners_port_as_those_of_ms_mpi_do)
{
    Listening own, other;
    for (End &client : std::vector<End>(2)) {
        End server;
        OK(client.connector->Bind(own.address, host.size));
        reach_reply(other, client, server);
        finish_and_send(client, server);
    }
}

SCENARIO(ALWAYS, a_wildcard_listener_serves_its_adapter)
{
    Listening listening(Address(host.storage.ss_family == AF_INET ? "0.0.0.0" : "::"));
    End client, server;
    listening.address = host.at(listening.address.port());
    reach_reply(listening, client, server);
    finish_and_send(client, server);
}

/* The argument is an address of another adapter. */
SCENARIO(ASKED, a_wildcard_listener_refuses_other_adapters)
{
    Listening listening(Address("0.0.0.0"));
    End own, server;
    EQUAL(listening.listener->GetConnectionRequest(server.connector, &server.request), ND_PENDING);
    Address other(argument);
    EQUAL(new_listener()->Bind(other, other.size), ND_INVALID_ADDRESS);
    CloseHandle(file);
    OK(winverbs::open_adapter(other, other.size, (IND2Adapter **)adapter.out()));
    OK(adapter->CreateOverlappedFile(&file));
    End foreign;
    EQUAL(foreign.request.end(foreign.start_connect(other.at(listening.address.port()))), ND_CONNECTION_REFUSED);
    HOLDS(server.request.is_pending());
    EQUAL(own.start_connect(host.at(listening.address.port())), ND_PENDING);
    OK(server.request.end());
}

SCENARIO(ALWAYS, a_destination_that_cannot_be_used_is_refused_at_once)
{
    End end;
    bool is_ipv4 = host.storage.ss_family == AF_INET;
    OK(end.connector->Bind(host, host.size));
    EQUAL(end.start_connect(Address(is_ipv4 ? "::1" : "127.0.0.1", 7471)), ND_NETWORK_UNREACHABLE);
    EQUAL(end.start_connect(Address(is_ipv4 ? "239.1.1.1" : "ff05::1", 7471)), ND_INVALID_ADDRESS);
    EQUAL(end.start_connect(Address(is_ipv4 ? "0.0.0.0" : "::", 7471)), BAD_NETWORK_NAME);
    EQUAL(end.connector->Connect(end.pair, nullptr, 0, 0, 0, nullptr, 0, &end.request), ND_INVALID_ADDRESS);
}

SCENARIO(ALWAYS, requests_go_to_the_connectors_in_the_order_in_which_they_wait)
{
    Listening listening;
    End clients[3], servers[3];
    for (End &server : servers)
        EQUAL(listening.listener->GetConnectionRequest(server.connector, &server.request), ND_PENDING);
    for (int index = 0; index < 3; index++) {
        char name[] = {'n', char('0' + index)};
        HOLDS(servers[index].request.is_pending());
        EQUAL(clients[index].start_connect(listening.address, name, 2), ND_PENDING);
        OK(servers[index].request.end());
        check_data(servers[index].connector, name, 2, limits.MaxCallerData);
    }
}

SCENARIO(ALWAYS, a_program_that_is_told_of_a_disconnect_keeps_its_requests_until_it_disconnects)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    Request told, late;
    OK(a.receive(8));
    OK(b.receive(8));
    EQUAL(b.connector->NotifyDisconnect(&told), ND_PENDING);
    EQUAL(a.connector->Disconnect(&a.request), ND_PENDING);
    a.expect(Nd2RequestTypeReceive, ND_CANCELED);
    EQUAL(a.send(8), ND_CONNECTION_INVALID);
    OK(told.end());
    OK(late.end(b.connector->NotifyDisconnect(&late)));
    let_packets_arrive();
    HOLDS(b.is_quiet() && a.request.is_pending());

    OK(b.request.end(b.connector->Disconnect(&b.request)));
    b.expect(Nd2RequestTypeReceive, ND_CANCELED);
    OK(a.request.end());
    EQUAL(a.connector->Disconnect(&a.request), ND_CONNECTION_INVALID);
    Listening listening;
    EQUAL(new_connector()->Connect(a.pair, listening.address, host.size, 0, 0, nullptr, 0, &late), ND_CONNECTION_ACTIVE);
}

SCENARIO(ALWAYS, a_program_that_is_not_told_has_its_requests_cancelled_however_the_peer_leaves)
{
    for (int way = 0; way < 3; way++) {
        Joined ends;
        End &a = ends.a, &b = ends.b;
        EQUAL(b.connector->NotifyDisconnect(&b.request), ND_PENDING);
        OK(b.connector->CancelOverlappedRequests());
        EQUAL(b.request.end(), ND_CANCELED);
        OK(a.receive(8));
        OK(b.receive(8));
        if (way == 0)
            EQUAL(a.connector->Disconnect(&a.request), ND_PENDING);
        else
            way == 1 ? a.connector.release() : a.pair.release();
        a.expect(Nd2RequestTypeReceive, ND_CANCELED);
        b.expect(Nd2RequestTypeReceive, ND_CANCELED);
        OK(b.request.end(b.connector->Disconnect(&b.request)));
    }
}

/* The argument is an address at which nothing answers. This takes as long as the connection manager tries. */
SCENARIO(ASKED, a_silent_peer_times_out)
{
    Listening listening;
    End end, client, server;
    EQUAL(end.start_connect(Address(argument, 7471)), ND_PENDING);
    reach_reply(listening, client, server);
    EQUAL(end.connector->GetOverlappedResult(&end.request, TRUE), ND_IO_TIMEOUT);
    EQUAL(server.connector->GetOverlappedResult(&server.request, TRUE), ND_IO_TIMEOUT);
    let_packets_arrive();
    EQUAL(client.request.end(client.connector->CompleteConnect(&client.request)), ND_CONNECTION_ABORTED);
}
