//! Credits on a link: no packet is sent unless a receive is known to be posted for it.

mod allotment;

use crate::packet::{DATA, LAST_CREDIT, MAY_NAME_LOANS};
use crate::{Control, MAX_DEPTH, PacketHeader, Records, Session, Urgency, Violation};

/// Receives for control messages. The last credit is kept for returning two or more, so the two
/// ends can neither both run out nor answer each other for ever.
const CONTROL_SLOTS: u8 = 4;
const CONTROL_RETURN: u8 = 2;
/// Receives beyond the window, lent only to a sender that flushes. A guess.
const RESERVE_SLOTS: usize = 4;
const OVERSPENT: Violation = Violation("it sent without credit");

/// Which end of the connection this is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It connected, and sends first.
    Active,
    /// It accepted. On iWARP it must not send before it has received.
    Passive,
}

/// What a receive held.
#[derive(Debug)]
pub enum Arrival<'a> {
    /// Records of a context. Call [`Link::free_slot`] when they are no longer read.
    Data(usize, Records<'a>),
    /// A control message, already applied to the session. Its slot counts as free.
    Control(Control),
}

/// One end of a link.
#[derive(Debug)]
pub struct Link {
    /// Marks and close.
    pub session: Session,
    may_send: bool,
    greeting_due: bool,
    data_held: bool,
    all_held: bool,
    data_flags: u8,

    data_credits: usize,
    control_credits: u8,
    packets_sent: u32,
    controls_sent: u64,
    /// An echo is awaited until the credit of this many control messages has come back.
    echo_at: u64,
    /// The strongest request for credit that is unanswered, and whether it is still to be sent.
    asked: Option<Urgency>,
    ask_due: bool,

    depth: usize,
    /// A slot goes round: held by the peer as credit, in use here, free, posted, granted.
    peer_data_credits: usize,
    peer_control_credits: u8,
    free_data: usize,
    free_control: u8,
    posted_data: usize,
    posted_control: u8,
    packets_received: u32,
    peer_urgency: Option<Urgency>,
    withhold: bool,
    reserve: usize,
    allotment: allotment::Allotment,
}

impl Link {
    /// The receives to post before connecting, for a window of `depth`.
    pub const fn slots(depth: usize) -> usize {
        depth + RESERVE_SLOTS + CONTROL_SLOTS as usize
    }

    /// An end with a window of `depth`, whose peer has one of `peer_depth`.
    pub fn new(role: Role, depth: usize, peer_depth: usize) -> Self {
        Self {
            session: Session::default(),
            may_send: role == Role::Active,
            greeting_due: role == Role::Active,
            data_held: false,
            all_held: false,
            data_flags: 0,
            data_credits: peer_depth,
            control_credits: CONTROL_SLOTS,
            packets_sent: 0,
            controls_sent: 0,
            echo_at: 0,
            asked: None,
            ask_due: false,
            depth,
            peer_data_credits: depth,
            peer_control_credits: CONTROL_SLOTS,
            free_data: 0,
            free_control: 0,
            posted_data: RESERVE_SLOTS,
            posted_control: 0,
            packets_received: 0,
            peer_urgency: None,
            withhold: false,
            reserve: RESERVE_SLOTS,
            allotment: allotment::Allotment::default(),
        }
    }

    /// Takes what a receive held.
    #[inline(always)]
    pub fn receive<'a>(&mut self, packet: &'a [u8]) -> Result<Arrival<'a>, Violation> {
        let header = PacketHeader::decode(packet)?;
        self.may_send = true;
        self.data_credits = self.data_credits.saturating_add(header.data_credits as usize);
        self.control_credits = self.control_credits.saturating_add(header.control_credits);
        // A peer may lend more than its first window, such as from a pool that it shares.
        if self.data_credits > MAX_DEPTH + RESERVE_SLOTS || self.control_credits > CONTROL_SLOTS {
            return Err(Violation("it granted more credit than any window holds"));
        }
        if header.data_credits > 0 {
            (self.asked, self.ask_due) = (None, false);
        }
        if header.kind == DATA {
            self.allotment.is_peer_stalled = header.flags & LAST_CREDIT != 0;
            self.count_data()?;
            return Ok(Arrival::Data(header.context.into(), Records(packet)));
        }
        self.receive_control(packet).map(Arrival::Control)
    }

    fn receive_control(&mut self, packet: &[u8]) -> Result<Control, Violation> {
        self.peer_control_credits = self.peer_control_credits.checked_sub(1).ok_or(OVERSPENT)?;
        self.free_control += 1;
        let control = Control::decode(packet)?;
        self.settle_allotment(&control)?;
        // With credit on its way, the request is stale: the peer asks again if it must.
        if self.peer_data_credits == 0 {
            self.peer_urgency = self.peer_urgency.max(control.urgency);
        }
        self.session.receive(&control)?;
        Ok(control)
    }

    /// Takes a write with immediate data, which counts as a data packet with no header.
    pub fn receive_immediate(&mut self) -> Result<(), Violation> {
        self.count_data()
    }

    /// Reports that a data packet's slot is no longer read.
    #[inline]
    pub fn free_slot(&mut self) {
        self.free_data += 1;
    }

    /// Whether the packets in use exceed the window. The newest must then be copied and freed.
    #[inline]
    pub fn is_over_window(&self) -> bool {
        self.in_use() > self.depth
    }

    /// Whether so many slots are in use that the peer may get no more credit.
    pub fn is_crowded(&self) -> bool {
        self.in_use() + self.threshold() > self.depth
    }

    /// Whether [`take_repost`](Self::take_repost) would say yes.
    #[inline]
    pub fn is_repost_due(&self) -> bool {
        self.free_control > 0
            || self.free_data > 0
                && (self.free_data * 2 >= self.threshold()
                    || self.peer_urgency.is_some()
                    || self.allotment.is_shrinking()
                    || self.free_data + self.posted_data >= self.reserve + self.threshold())
    }

    /// Whether to post every free slot now, as one chain. If so, they count as posted.
    #[inline]
    pub fn take_repost(&mut self) -> bool {
        let due = self.is_repost_due();
        if due {
            self.repost();
        }
        due
    }

    /// Every free slot is posted now, due or not.
    #[inline]
    pub fn repost(&mut self) {
        self.posted_data += std::mem::take(&mut self.free_data);
        self.posted_control += std::mem::take(&mut self.free_control);
    }

    /// Stops or resumes the return of data credit, to bound what waits outside the slots.
    pub fn withhold_credit(&mut self, withhold: bool) {
        self.withhold = withhold;
    }

    /// Why the peer wants credit beyond the window, if it does.
    pub fn peer_urgency(&self) -> Option<Urgency> {
        self.peer_urgency
    }

    /// Stops or resumes our own data packets. Control messages go on.
    pub fn hold_data(&mut self, hold: bool) {
        (self.data_held, self.all_held) = (hold, false);
    }

    /// Stops control messages too, until the next [`hold_data`](Self::hold_data).
    pub fn hold_all(&mut self) {
        (self.data_held, self.all_held) = (true, true);
    }

    /// Says whether data packets may now name loans that the peer must fetch.
    pub fn set_names_loans(&mut self, names_loans: bool) {
        self.data_flags = if names_loans { MAY_NAME_LOANS } else { 0 };
    }

    /// Whether the peer has yet to fetch a loan.
    pub fn names_loans(&self) -> bool {
        self.data_flags != 0
    }

    /// Whether a data packet may be sent.
    #[inline]
    pub fn can_send_data(&self) -> bool {
        self.may_send && self.data_credits > 0 && !self.data_held && !self.session.peer_gone()
    }

    /// Spends a credit, and gives the header of a data packet. Credit for the peer rides on it.
    #[inline(always)]
    pub fn send_data(&mut self, context: usize) -> Option<PacketHeader> {
        self.spend_data_credit().then(|| {
            let (data_credits, control_credits) = self.grant();
            PacketHeader {
                kind: DATA,
                flags: self.data_flags | if self.data_credits == 0 { LAST_CREDIT } else { 0 },
                context: context as u8,
                control_credits,
                data_credits,
            }
        })
    }

    /// Spends a credit on a write with immediate data, if one may be sent. It carries none back.
    pub fn send_immediate(&mut self) -> bool {
        self.spend_data_credit()
    }

    /// Reports that data which somebody waits for is stuck for want of credit.
    pub fn ask_for_credit(&mut self, urgency: Urgency) {
        if self.data_credits == 0 && self.asked < Some(urgency) {
            (self.asked, self.ask_due) = (Some(urgency), true);
        }
    }

    /// Has the peer's program show that all which was sent so far has arrived. It does so unasked, by
    /// returning the credit of a later control message. Gives a mark for [`has_echoed`](Self::has_echoed).
    pub fn ask_for_echo(&mut self) -> u64 {
        self.echo_at = self.controls_sent + 1;
        self.echo_at
    }

    /// Whether the echo with this mark has come, whatever was asked for since.
    pub fn has_echoed(&self, mark: u64) -> bool {
        mark + u64::from(self.unreturned_controls()) <= self.controls_sent
    }

    /// Whether the latest [`ask_for_echo`](Self::ask_for_echo) is unanswered.
    pub fn awaits_echo(&self) -> bool {
        !self.has_echoed(self.echo_at)
    }

    /// Whether there is something to say that no data packet will carry in time.
    #[inline]
    pub fn is_control_due(&self) -> bool {
        let enough_data = if self.peer_urgency.is_some() { 1 } else { self.threshold() };
        self.posted_control >= CONTROL_RETURN
            || self.grantable() >= enough_data
            || self.greeting_due
            || self.ask_due
            || self.is_echo_due()
            || self.allotment.has_news()
            || self.session.has_news()
    }

    /// The next control message to send, if one is due and has a credit.
    pub fn send_control(&mut self) -> Option<Control> {
        let least_credits = if self.posted_control >= CONTROL_RETURN { 1 } else { 2 };
        if !self.may_send() || !self.is_control_due() || self.control_credits < least_credits {
            return None;
        }
        self.control_credits -= 1;
        self.controls_sent += 1;
        self.greeting_due = false;
        let urgency = self.asked.filter(|_| std::mem::take(&mut self.ask_due));
        let (data_credits, control_credits) = self.grant();
        let (recall, returned) = self.allotment.take_news();
        Some(Control {
            urgency,
            control_credits,
            data_credits,
            recall,
            returned,
            ..self.session.transmit()
        })
    }

    /// Whether anything at all may be posted now.
    pub fn may_send(&self) -> bool {
        self.may_send && !self.all_held
    }

    /// The data packets sent so far, wrapping.
    pub fn packets_sent(&self) -> u32 {
        self.packets_sent
    }

    /// The data packets received so far, wrapping.
    pub fn packets_received(&self) -> u32 {
        self.packets_received
    }

    fn unreturned_controls(&self) -> u8 {
        CONTROL_SLOTS.saturating_sub(self.control_credits)
    }

    /// The peer may keep the credit of a lone control message, so an echo can take two.
    #[inline]
    fn is_echo_due(&self) -> bool {
        self.echo_at > 0
            && self.awaits_echo()
            && (self.controls_sent < self.echo_at || self.unreturned_controls() < CONTROL_RETURN)
    }

    #[inline]
    fn spend_data_credit(&mut self) -> bool {
        let can_send = self.can_send_data();
        if can_send {
            self.data_credits -= 1;
            self.packets_sent = self.packets_sent.wrapping_add(1);
        }
        can_send
    }

    #[inline(always)]
    fn count_data(&mut self) -> Result<(), Violation> {
        if self.session.peer_ended() {
            return Err(Violation("it sent data after its end mark"));
        }
        self.peer_data_credits = self.peer_data_credits.checked_sub(1).ok_or(OVERSPENT)?;
        self.packets_received = self.packets_received.wrapping_add(1);
        self.allotment.ran_dry |= self.peer_data_credits == 0 || self.allotment.is_peer_stalled;
        Ok(())
    }

    /// Credit worth a control message of its own: a quarter of the window. A guess.
    #[inline]
    fn threshold(&self) -> usize {
        (self.depth / 4).max(1)
    }

    #[inline]
    fn in_use(&self) -> usize {
        self.depth + self.reserve - self.peer_data_credits - self.free_data - self.posted_data
    }

    #[inline]
    fn grantable(&self) -> usize {
        match (self.withhold, self.peer_urgency) {
            (true, _) => 0,
            (false, Some(_)) => self.posted_data,
            (false, None) => self.posted_data.saturating_sub(self.reserve),
        }
    }

    #[inline]
    fn grant(&mut self) -> (u32, u8) {
        let (data, control) = (self.grantable(), std::mem::take(&mut self.posted_control));
        self.posted_data -= data;
        self.peer_data_credits += data;
        self.peer_control_credits += control;
        if data > 0 {
            self.peer_urgency = None;
        }
        (data as u32, control)
    }
}
