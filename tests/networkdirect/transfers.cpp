/* Sends, writes and reads, and how they fail. */
#include "harness.h"

SCENARIO(ALWAYS, a_send_gathers_and_a_receive_scatters)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    fill(a.memory, MEMORY, 3);
    ND2_SGE from[] = {a.piece(100000, 70000), a.piece(0, 0), a.piece(5, 30)}, to[] = {b.piece(9, 1000), b.piece(2000, 90000)};
    OK(b.pair->Receive((void *)11, to, 2));
    OK(b.pair->Receive((void *)12, nullptr, 0));
    OK(a.pair->Send((void *)21, from, 3, 0));
    OK(a.pair->Send((void *)22, nullptr, 0, 0));
    ND2_RESULT first = b.expect(Nd2RequestTypeReceive), second = b.expect(Nd2RequestTypeReceive);
    HOLDS(first.RequestContext == (void *)11 && first.BytesTransferred == 70030);
    HOLDS(second.RequestContext == (void *)12 && second.BytesTransferred == 0);
    HOLDS(!memcmp(b.memory + 9, a.memory + 100000, 1000) && !memcmp(b.memory + 2000, a.memory + 101000, 69000));
    HOLDS(!memcmp(b.memory + 71000, a.memory + 5, 30) && b.memory[71030] == 0);
    EQUAL(a.expect(Nd2RequestTypeSend).RequestContext, 21);
    EQUAL(a.expect(Nd2RequestTypeSend).RequestContext, 22);
}

SCENARIO(ALWAYS, inline_data_is_copied_from_any_memory_in_any_number_of_pieces)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    char text[129], copy[129];
    ND2_SGE pieces[65];
    fill(text, sizeof text, 5), memcpy(copy, text, sizeof text);
    for (int index = 0; index < 65; index++)
        pieces[index] = {text + 2 * index, index < 64 ? 2u : 1u, 0xBAD};
    EQUAL(a.pair->Send(nullptr, pieces, 65, ND_OP_FLAG_INLINE), ND_BUFFER_OVERFLOW);
    OK(b.receive(200));
    OK(a.pair->Write(nullptr, pieces, 64, b.address(1000), b.region->GetRemoteToken(), ND_OP_FLAG_INLINE));
    OK(a.pair->Send(nullptr, pieces, 64, ND_OP_FLAG_INLINE));
    memset(text, 0, sizeof text);
    EQUAL(b.expect(Nd2RequestTypeReceive).BytesTransferred, 128);
    HOLDS(!memcmp(b.memory, copy, 128) && !memcmp(b.memory + 1000, copy, 128));
}

SCENARIO(ALWAYS, either_side_writes_and_reads)
{
    Joined ends;
    for (int side = 0; side < 2; side++) {
        End &a = side ? ends.b : ends.a, &b = side ? ends.a : ends.b;
        UINT32 token = b.region->GetRemoteToken();
        fill(a.memory, MEMORY, 9 + side);
        ND2_SGE out[] = {a.piece(0, 40000), a.piece(40000, 10001)}, in[] = {a.piece(100000, 1), a.piece(100001, 50000)};
        OK(a.pair->Write((void *)1, out, 2, b.address(7), token, 0));
        OK(a.pair->Read((void *)2, in, 2, b.address(7), token, 0));
        OK(a.pair->Read((void *)3, nullptr, 0, b.address(), token, 0));
        OK(a.pair->Write((void *)4, nullptr, 0, b.address(), token, 0));
        for (int context = 1; context <= 4; context++)
            EQUAL(a.expect(context & 2 ? Nd2RequestTypeRead : Nd2RequestTypeWrite).RequestContext, context);
        HOLDS(!memcmp(b.memory + 7, a.memory, 50001) && !memcmp(a.memory + 100000, a.memory, 50001) && b.is_quiet());
    }
}

SCENARIO(ALWAYS, a_fenced_send_carries_what_a_silent_read_has_brought)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    fill(b.memory + 100000, 90000, 4);
    ND2_SGE sink = a.piece(0, 90000);
    OK(b.receive(90000));
    OK(a.pair->Read(nullptr, &sink, 1, b.address(100000), b.region->GetRemoteToken(), ND_OP_FLAG_SILENT_SUCCESS));
    OK(a.send(90000, ND_OP_FLAG_READ_FENCE));
    a.expect(Nd2RequestTypeSend);
    b.expect(Nd2RequestTypeReceive);
    HOLDS(!memcmp(b.memory, b.memory + 100000, 90000) && a.is_quiet());
}

SCENARIO(ALWAYS, receives_and_the_initiator_may_have_queues_of_their_own)
{
    End a, b;
    auto receives = new_queue();
    OK(adapter->CreateQueuePair(IID_IND2QueuePair, receives, a.queue, a.memory, 1, 1, 1, 1, 0, a.pair.out()));
    join(a, b);
    OK(a.receive(8));
    OK(b.receive(8));
    OK(b.send(8));
    b.expect(Nd2RequestTypeSend);
    OK(a.send(8));
    a.expect(Nd2RequestTypeSend);
    HOLDS(a.is_quiet());
    a.queue = static_cast<decltype(receives) &&>(receives);
    a.expect(Nd2RequestTypeReceive);
}

SCENARIO(ALWAYS, the_initiator_needs_a_connection)
{
    End end;
    auto window = new_window();
    EQUAL(end.send(8), ND_CONNECTION_INVALID);
    EQUAL(end.pair->Write(nullptr, nullptr, 0, 0, 0, 0), ND_CONNECTION_INVALID);
    EQUAL(end.pair->Read(nullptr, nullptr, 0, 0, 0, 0), ND_CONNECTION_INVALID);
    EQUAL(end.pair->Bind(nullptr, end.region, window, end.memory, 8, ND_OP_FLAG_ALLOW_READ), ND_CONNECTION_INVALID);
    EQUAL(end.pair->Invalidate(nullptr, window, 0), ND_CONNECTION_INVALID);
}

SCENARIO(ALWAYS, a_refused_request_leaves_the_queue_pair_working)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    auto window = new_window();
    UINT32 token = b.region->GetRemoteToken();
    ND2_SGE many[9], huge[] = {a.piece(0, limits.MaxTransferLength), a.piece(0, 1)}, nowhere = {nullptr, 1, 0};
    for (ND2_SGE &piece : many)
        piece = a.piece(0, 1);
    auto all_refuse = [&](const ND2_SGE *list, ULONG count, HRESULT status) {
        EQUAL(a.pair->Send(nullptr, list, count, 0), status);
        EQUAL(a.pair->Receive(nullptr, list, count), status);
        EQUAL(a.pair->Write(nullptr, list, count, b.address(), token, 0), status);
        EQUAL(a.pair->Read(nullptr, list, count, b.address(), token, 0), status);
    };
    all_refuse(many, 9, ND_DATA_OVERRUN);
    all_refuse(huge, 2, ND_BUFFER_OVERFLOW);
    all_refuse(nullptr, 1, ND_INVALID_PARAMETER_2);
    EQUAL(a.pair->Send(nullptr, &nowhere, 1, ND_OP_FLAG_INLINE), ND_ACCESS_VIOLATION);
    EQUAL(a.send(1, ND_OP_FLAG_ALLOW_READ), ND_INVALID_PARAMETER_4);
    EQUAL(a.pair->Write(nullptr, many, 1, b.address(), token, ND_OP_FLAG_SEND_AND_SOLICIT_EVENT), ND_INVALID_PARAMETER_6);
    EQUAL(a.pair->Read(nullptr, many, 1, b.address(), token, ND_OP_FLAG_INLINE), ND_INVALID_PARAMETER_6);
    EQUAL(a.pair->Bind(nullptr, a.region, window, a.memory, 8, ND_OP_FLAG_INLINE), ND_INVALID_PARAMETER_6);
    EQUAL(a.pair->Invalidate(nullptr, window, ND_OP_FLAG_INLINE), ND_INVALID_PARAMETER_3);

    for (int index = 0; index < DEPTH; index++) {
        OK(a.receive(8));
        OK(a.pair->Write(nullptr, many, 8, b.address(), token, 0));
    }
    all_refuse(many, 1, ND_NO_MORE_ENTRIES);
    EQUAL(a.pair->Bind(nullptr, a.region, window, a.memory, 8, ND_OP_FLAG_ALLOW_READ), ND_NO_MORE_ENTRIES);
    EQUAL(a.pair->Invalidate(nullptr, window, 0), ND_NO_MORE_ENTRIES);
    for (int index = 0; index < DEPTH; index++)
        a.expect(Nd2RequestTypeWrite);
    OK(b.receive(8));
    OK(a.send(8));
    a.expect(Nd2RequestTypeSend);
}

SCENARIO(ALWAYS, a_message_that_is_too_long_fails_at_both_ends_and_cancels_the_rest)
{
    Joined ends;
    End &a = ends.a, &b = ends.b;
    OK(b.receive(7));
    OK(b.receive(8));
    OK(a.send(8, ND_OP_FLAG_SILENT_SUCCESS));
    b.expect(Nd2RequestTypeReceive, ND_BUFFER_OVERFLOW);
    b.expect(Nd2RequestTypeReceive, ND_CANCELED);
    a.expect(Nd2RequestTypeSend, ND_DATA_OVERRUN);
    OK(a.send(1));
    a.expect(Nd2RequestTypeSend, ND_CANCELED);
    EQUAL(a.connector->Disconnect(&a.request), ND_PENDING);
    b.connector.release();
    OK(a.request.end());
}

SCENARIO(ALWAYS, memory_that_is_not_registered_for_the_request_is_an_access_violation)
{
    for (int way = 0; way < 7; way++) {
        Joined ends;
        End &a = ends.a, &b = ends.b;
        auto own = registered(a.memory, 64, 0), theirs = registered(b.memory, 64, ND_MR_FLAG_ALLOW_LOCAL_WRITE);
        ND2_SGE good = a.piece(0, 8), past_end = a.piece(MEMORY - 4, 8), read_only = {a.memory, 8, own->GetLocalToken()};
        UINT32 token = b.region->GetRemoteToken();
        fill(a.memory, 8, 1);
        OK(way == 0   ? a.pair->Send(nullptr, &past_end, 1, 0)
           : way == 1 ? a.pair->Write(nullptr, &past_end, 1, b.address(), token, 0)
           : way == 2 ? a.pair->Write(nullptr, &good, 1, b.address(MEMORY - 4), token, 0)
           : way == 3 ? a.pair->Write(nullptr, &good, 1, b.address(), theirs->GetRemoteToken(), 0)
           : way == 4 ? a.pair->Read(nullptr, &read_only, 1, b.address(), token, 0)
           : way == 5 ? a.pair->Read(nullptr, &good, 1, b.address(MEMORY - 4), token, 0)
                      : a.pair->Read(nullptr, &good, 1, b.address(), theirs->GetRemoteToken(), 0));
        a.expect(way == 0 ? Nd2RequestTypeSend : way < 4 ? Nd2RequestTypeWrite : Nd2RequestTypeRead, ND_ACCESS_VIOLATION);
        HOLDS(b.memory[0] == 0 && b.memory[MEMORY - 4] == 0 && a.memory[0] == 1);
    }
}

SCENARIO(ALWAYS, a_receive_into_bad_memory_is_a_remote_error_for_the_sender)
{
    Joined ends;
    ND2_SGE past_end = ends.b.piece(MEMORY - 4, 8);
    OK(ends.b.pair->Receive(nullptr, &past_end, 1));
    OK(ends.a.send(8));
    ends.b.expect(Nd2RequestTypeReceive, ND_ACCESS_VIOLATION);
    ends.a.expect(Nd2RequestTypeSend, ND_REMOTE_ERROR);
}

SCENARIO(ALWAYS, a_send_that_finds_no_receive_times_out)
{
    Joined ends;
    OK(ends.a.send(8));
    ends.a.expect(Nd2RequestTypeSend, ND_IO_TIMEOUT);
}

SCENARIO(ALWAYS, a_flush_cancels_the_requests_of_one_queue_pair)
{
    End flushed, other;
    OK(adapter->CreateQueuePair(IID_IND2QueuePair, flushed.queue, flushed.queue, nullptr, 1, 1, 1, 1, 0, other.pair.out()));
    OK(other.receive(8));
    OK(flushed.receive(8, 1));
    OK(flushed.receive(8, 2));
    OK(flushed.pair->Flush());
    EQUAL(flushed.expect(Nd2RequestTypeReceive, ND_CANCELED).RequestContext, 1);
    EQUAL(flushed.expect(Nd2RequestTypeReceive, ND_CANCELED).RequestContext, 2);
    HOLDS(flushed.is_quiet());
}

SCENARIO(ALWAYS, a_released_queue_pair_leaves_a_result_for_every_request_in_order)
{
    enum { MANY = 20000 };
    End a(nullptr, 2 * MANY), b;
    OK(adapter->CreateQueuePair(IID_IND2QueuePair, a.queue, a.queue, a.memory, MANY, 1, 1, 1, 0, a.pair.out()));
    for (int index = 0; index < MANY; index++)
        OK(a.receive(8, index));
    join(a, b);
    OK(b.send(8));
    b.expect(Nd2RequestTypeSend);
    a.pair.release();
    OK(a.request.end(a.queue->Notify(ND_CQ_NOTIFY_ANY, &a.request)));
    for (int index = 0; index < MANY; index++)
        EQUAL(a.expect(Nd2RequestTypeReceive, index ? ND_CANCELED : ND_SUCCESS).RequestContext, index);
    HOLDS(a.is_quiet());
}
