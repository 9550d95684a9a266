//! Uses of names that are no `Var`s, from where run-time control flow may have come between.
//!
//! Such a use may change something in all threads that only some should see. So it gets a *watch*, which is made before
//! the call that the name takes part in and ends after it. A use outside any call has only the check at its start.

use proc_macro2::{Ident, Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Expr, UnOp};

use crate::analysis::{bare, is_in_capitals};
use crate::body::Rewriter;
use crate::code;
use crate::names::{Binding, Birth, Name};

/// Methods of the standard containers that take `&self`, and give no part of it.
const MEASURING_METHODS: [&str; 6] = ["len", "is_empty", "contains", "contains_key", "is_some", "is_none"];

/// The same that may give a part.
const LENDING_METHODS: [&str; 9] =
    ["get", "iter", "first", "last", "as_ref", "as_slice", "borrow", "chunks", "windows"];

/// What a method's name says of it. The expansion's `Reading` has the same variants, and checks the receiver's type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reading {
    Measures,
    Lends,
    Shared,
}

/// Standard methods that take `self`.
const CONSUMING_METHODS: [&str; 6] = ["unwrap", "expect", "unwrap_or", "map", "map_or", "into_iter"];

/// What is done with a place.
#[derive(Clone, Copy, PartialEq)]
pub enum Usage {
    /// Its value is an operand.
    Operand,
    /// It is taken as it is, which moves, copies or reborrows it.
    Taken { moves: bool },
    /// `&`
    Shared,
    /// `&mut`, or something that a macro does.
    Mutable,
    /// It is a method's receiver, or is called. The flags go by the method's name.
    Receiver { reads: Option<Reading>, consumes: bool },
    /// It is part of a larger place, whose use has been noted.
    Noted,
}

impl Usage {
    pub fn receiver_of(method: &Ident) -> Self {
        let is_among = |names: &[&str]| names.iter().any(|name| method == name);
        let kinds: [(&[&str], _); 3] = [
            (&MEASURING_METHODS, Reading::Measures),
            (&LENDING_METHODS, Reading::Lends),
            (&["clone"], Reading::Shared),
        ];
        let reads = kinds.into_iter().find_map(|(names, kind)| is_among(names).then_some(kind));
        Self::Receiver { reads, consumes: is_among(&CONSUMING_METHODS) }
    }
}

/// A statement, or an expression that gets a block of its own.
#[derive(Default)]
pub struct Frame {
    /// Greater than that of each frame that began earlier.
    number: usize,
    /// How many names were known as it began.
    known: usize,
    /// The statements that go before it.
    pub before: Vec<TokenStream>,
    /// Whether it is a `let`, whose names may keep a borrow.
    pub is_let: bool,
    is_in_call: bool,
}

/// A call that is no argument of another in its frame.
pub struct OuterCall {
    known: usize,
    level: usize,
    watches: Vec<TokenStream>,
}

#[derive(Default)]
pub struct Uses {
    pub frame: Frame,
    frames: usize,
    /// The usage of the next expression that is visited, unless that is taken as it is.
    pub next: Option<Usage>,
    /// A `&mut` can get from an argument to any of these, through the calls and blocks between.
    pub outer_calls: Vec<OuterCall>,
    /// The watches of the innermost call, together with the methods that are called on its result.
    inner: Vec<TokenStream>,
    /// The least level of a name that was watched, and whether a closure was met, in what a pattern is matched with.
    oldest: Option<usize>,
    pub has_closure: bool,
}

/// `expr` inside its watches.
fn watched(watches: Vec<TokenStream>, expr: TokenStream, is_argument: bool) -> TokenStream {
    let end = if is_argument { quote!(after_argument) } else { quote!(after) };
    watches.into_iter().rev().fold(expr, |inner, watch| quote!(#watch.#end(#inner)))
}

/// The name that a place is a part of, and the parts on the way to it, as far as they are fields.
pub fn prefixes(place: &Expr) -> Option<(Vec<&Expr>, bool)> {
    match bare(place) {
        Expr::Field(field) => prefixes(&field.base).map(|(mut all, is_whole)| {
            all.extend(is_whole.then_some(bare(place)));
            (all, is_whole)
        }),
        Expr::Index(index) => Some((prefixes(&index.expr)?.0, false)),
        Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => Some((prefixes(&unary.expr)?.0, false)),
        path @ Expr::Path(_) => Some((vec![path], true)),
        _ => None,
    }
}

impl Rewriter {
    /// Calls `action` in a new frame, and gives the statements that go before what it makes.
    pub fn framed<R>(&mut self, is_let: bool, action: impl FnOnce(&mut Self) -> R) -> (Vec<TokenStream>, R) {
        self.uses.frames += 1;
        let frame = Frame { number: self.uses.frames, known: self.names.len(), is_let, ..Frame::default() };
        let outer = std::mem::replace(&mut self.uses.frame, frame);
        let result = action(self);
        (std::mem::replace(&mut self.uses.frame, outer).before, result)
    }

    /// The same for what a pattern is matched with. Also gives the birth of its names, for which `mark` is a `Before`
    /// that comes ahead of the statements. That is needed only if their level is less than the current one.
    pub fn matched<R>(
        &mut self,
        mark: &Ident,
        is_let: bool,
        action: impl FnOnce(&mut Self) -> R,
    ) -> (Vec<TokenStream>, R, Birth) {
        let outer = (self.uses.oldest.take(), std::mem::take(&mut self.uses.has_closure));
        let (before, result) = self.framed(is_let, action);
        let mut birth = Birth { has_closure: self.uses.has_closure, ..self.born_here() };
        if let Some(level) = self.uses.oldest.filter(|&level| level < self.level) {
            (birth.place, birth.level) = (quote!(#mark.birthplace()), level);
        }
        self.uses.oldest = self.uses.oldest.into_iter().chain(outer.0).min();
        self.uses.has_closure |= outer.1;
        (before, result, birth)
    }

    pub fn expr_as(&mut self, expr: &Expr, usage: Usage) -> Expr {
        self.uses.next = Some(usage);
        self.expr(expr)
    }

    pub fn default_usage(&self) -> Usage {
        Usage::Taken { moves: self.uses.frame.is_in_call }
    }

    /// Calls `rewrite`, which makes a call, and gives the watches that go around that.
    fn watches_of(&mut self, usage: Usage, rewrite: impl FnOnce(&mut Self)) -> Vec<TokenStream> {
        let (was_in_call, inner) = (std::mem::replace(&mut self.uses.frame.is_in_call, true), self.uses.inner.len());
        if !was_in_call {
            self.uses.outer_calls.push(OuterCall { known: self.names.len(), level: self.level, watches: Vec::new() });
        }
        rewrite(self);
        self.uses.frame.is_in_call = was_in_call;
        if was_in_call && matches!(usage, Usage::Receiver { .. }) {
            return Vec::new();
        }
        let outer = if was_in_call { None } else { self.uses.outer_calls.pop() };
        outer.into_iter().flat_map(|call| call.watches).chain(self.uses.inner.drain(inner..)).collect()
    }

    /// Rewrites a call with `rewrite`, and puts it inside its watches.
    pub fn call(&mut self, call: &mut Expr, usage: Usage, rewrite: impl FnOnce(&mut Self, &mut Expr)) {
        let watches = self.watches_of(usage, |this| rewrite(this, call));
        if !watches.is_empty() {
            let result = watched(watches, call.to_token_stream(), self.uses.frame.is_in_call);
            // Under a `&`, rustc would infer a watch's result from the reference that is expected, and rule out a coercion.
            let is_borrowed = matches!(usage, Usage::Shared | Usage::Noted);
            *call = Expr::Verbatim(if is_borrowed { quote!((#result,).0) } else { result });
        }
    }

    /// A macro that stands as a statement, and may declare names.
    pub fn macro_statement(&mut self, call: &syn::StmtMacro) -> TokenStream {
        let watches = self.watches_of(Usage::Operand, |this| this.note_macro(&call.mac));
        let names: Vec<Ident> = watches.iter().map(|_| self.fresh("watch")).collect();
        match names.is_empty() || crate::analysis::cfg_among(&call.attrs).is_some() {
            true => quote!(#call),
            false => quote!(#(let #names = #watches;)* #call; #(#names.after(());)*),
        }
    }

    pub fn site(&self, name: &Ident, birth: &Birth, usage: Usage) -> TokenStream {
        let (text, birthplace, is_vague) = (name.to_string(), &birth.place, birth.has_closure || self.types.is_vague);
        let moves = usage == Usage::Taken { moves: true };
        code!(name.span(), api => #api::Site {
            name: #text, birthplace: #birthplace, is_vague: #is_vague, moves: #moves, reads: false
        })
    }

    /// The `Contents` of what `pointer` points to.
    fn contents(&self, span: Span, birth: &Birth, pointer: TokenStream) -> TokenStream {
        match birth.has_closure || self.types.is_vague {
            true => code!(span, api => #api::Contents::of(#pointer)),
            false => code!(span, api => #api::Cells::of(#pointer).contents()),
        }
    }

    /// [`Rewriter::site`] for the use of a place that `pointer` points to.
    fn site_at(&self, name: &Ident, birth: &Birth, usage: Usage, pointer: TokenStream) -> TokenStream {
        let (site, span) = (self.site(name, birth, usage), name.span());
        let Usage::Receiver { reads: Some(reading), .. } = usage else { return site };
        let contents = match reading {
            Reading::Measures => code!(span, api => #api::Contents::of(#pointer)),
            _ => self.contents(span, birth, pointer),
        };
        let reading = Ident::new(&format!("{reading:?}"), span);
        code!(span, api => #api::Site { reads: #contents.is_only_read(#api::Reading::#reading), ..#site })
    }

    /// Rewrites an operand of an operator, which may be the user's own.
    pub fn operator_operand(&mut self, expr: &Expr) -> Expr {
        let (value, place) = (self.operand(expr), bare(expr));
        let is_outer =
            |name: &Name| !name.is_variable() && name.binding != Binding::Closure && name.birth.level < self.level;
        let (Some((parts, is_whole)), Some(name)) = (prefixes(place), self.root(place)) else { return value };
        if !is_outer(&name) || !(is_whole || matches!(place, Expr::Index(_))) {
            return value;
        }
        let (Name { ident, birth, .. }, span, place) = (name, place.span(), parts[parts.len() - 1]);
        let (contents, site) =
            (self.contents(span, &birth, quote!(&raw const #place)), self.site(&ident, &birth, Usage::Operand));
        Expr::Verbatim(quote_spanned!(span=> #contents.operand(#site, #is_whole).after(#value)))
    }

    /// Notes a use of a place. Gives a check that must stand directly around it, if there is one.
    pub fn note(&mut self, place: &Expr, usage: Usage) -> Option<TokenStream> {
        let (parts, is_whole) = prefixes(place).filter(|_| usage != Usage::Noted)?;
        let usage = if matches!(usage, Usage::Taken { .. }) && !is_whole { Usage::Operand } else { usage };
        let (root, Expr::Path(path)) = (parts[0], parts[0]) else { return None };
        let (ident, whole) = (&path.path.segments.last()?.ident, parts[parts.len() - 1]);
        let Some(position) = self.position(root) else {
            // A type has no statics, and its arguments may have to be inferred.
            let owner = path.path.segments.iter().rev().nth(1).map(|segment| segment.ident.to_string());
            let is_in_a_type = path.qself.is_some() || owner.is_some_and(|name| name.starts_with(char::is_uppercase));
            if is_in_capitals(ident) && !is_in_a_type && matches!(usage, Usage::Receiver { .. } | Usage::Shared) {
                let place = code!(ident.span(), api => #api::Birthplace::KERNEL);
                let site = self.site_at(ident, &Birth { place, ..self.born_here() }, usage, quote!(&#whole));
                let reach = code!(ident.span(), api => #api::Inert::of(&#root).reach());
                self.add_watch(watch(ident.span(), reach, site), 0, None);
            }
            return None;
        };
        let (name, span) = (self.names[position].clone(), ident.span());
        self.uses.has_closure |= name.birth.has_closure && usage != Usage::Operand;
        let is_lent = name.birth.level < self.level && usage != Usage::Operand;
        let mut site = self.site_at(ident, &name.birth, usage, quote!(&raw const #whole));
        if matches!(usage, Usage::Receiver { reads: None, .. }) && is_whole && parts.len() == 1 {
            site = code!(span, api => #api::Site { moves: #api::Destructor::of_type(#api::type_of(&#root)).exists(), ..#site });
        }
        let mut check = None;
        match (name.binding, &name.ledger) {
            (Binding::Closure, _) if usage == (Usage::Taken { moves: true }) => {
                self.note_closure_call(position, span, usage);
                return None;
            }
            (Binding::Var | Binding::Borrowed | Binding::Closure, _) => return None,
            (_, Some(ledger)) => {
                let checked = quote_spanned!(span=> #ledger.check(&#root));
                let is_value = matches!(usage, Usage::Operand | Usage::Taken { .. });
                check = (is_value && name.lent_in > self.uses.frame.number).then(|| checked.clone());
                if is_lent {
                    self.names[position].lent_in = self.uses.frame.number;
                    let may_be_mutable = matches!(usage, Usage::Mutable | Usage::Receiver { consumes: false, .. });
                    self.add_watch(quote_spanned!(span=> #ledger.lend(&#root, #site, #may_be_mutable)), position, None);
                } else if name.lent_in > 0 || name.birth.level < self.level {
                    self.add_watch(checked, position, None);
                }
            }
            _ => {}
        }
        if !is_lent {
            return check;
        }
        self.uses.oldest = self.uses.oldest.into_iter().chain([name.birth.level]).min();
        let first = Ident::new(if name.birth.has_closure { "Reference" } else { "Inert" }, span);
        let reads = matches!(usage, Usage::Shared | Usage::Receiver { reads: Some(_), .. });
        let reach = match (name.binding, usage, parts.get(1)) {
            (Binding::Comptime, ..) | (Binding::OwnSelf, Usage::Shared | Usage::Taken { .. }, _) => return check,
            (Binding::OwnSelf, ..) => code!(span, api => #api::Copied::of(&raw const #root).reach()),
            (_, Usage::Taken { .. }, _) => code!(span, api => #api::#first::of(&#whole).reach()),
            (_, Usage::Shared, _) | (Binding::Shared, ..) => {
                code!(span, api => #api::#first::of(&#whole).reach_to_read())
            }
            (Binding::Mutable, _, Some(field)) => {
                let pointer = &name.pointer;
                quote_spanned!(span=> #pointer.field(&raw const #field).reach())
            }
            _ if reads => code!(span, api => #api::#first::of(&#root).reach_to_read()),
            _ => code!(span, api => #api::#first::of(&#root).reach()),
        };
        // A watch that only reads borrows the name, which a call further out may need to change.
        let is_mutable = match (name.binding, usage) {
            (Binding::Shared, _) | (_, Usage::Shared) => false,
            (binding, _) => binding == Binding::Mutable || !reads,
        };
        let is_unchanging = !matches!(name.binding, Binding::OwnSelf | Binding::Mutable);
        let private = match usage {
            _ if name.binding == Binding::Shared => Some(code!(span, api => #api::Private::of(&#root).reach())),
            Usage::Receiver { reads: Some(Reading::Measures), .. } | Usage::Receiver { consumes: true, .. } => None,
            // An element's owner stays borrowed.
            Usage::Receiver { .. } if !is_whole => Some(code!(span, api => #api::Private::of(&&#whole).reach())),
            Usage::Receiver { .. } => Some(code!(span, api => #api::Private::of(&#root).reach())),
            // Its type may not be known yet, so no method can be looked up.
            Usage::Shared if parts.len() == 1 => Some(code!(span, api => #api::bytes_of_local(&#root))),
            Usage::Shared => Some(code!(span, api => #api::bytes_of(&#whole))),
            _ => None,
        };
        if let Some(private) = private.filter(|_| self.uses.frame.is_in_call && is_unchanging) {
            self.add_watch(watch(span, private, site.clone()), position, None);
        }
        self.add_watch(watch(span, reach, site), position, is_mutable.then_some(name.birth.level));
        check
    }

    /// Notes that the closure with this position is called, here or by another. One that is a parameter may be host code.
    pub fn note_closure_call(&mut self, position: usize, span: Span, usage: Usage) {
        let Name { ident, birth, .. } = self.names[position].clone();
        if birth.is_parameter && birth.level < self.level {
            let (mut name, site) = (ident.clone(), self.site(&ident, &birth, usage));
            name.set_span(ident.span().located_at(span));
            let reach = code!(span, api => #api::Private::of(&#name).reach_closure());
            self.add_watch(watch(span, reach, site), position, None);
        }
    }

    /// `level` is that of the name, if a `&mut` from it can get to calls further out.
    pub fn add_watch(&mut self, watch: TokenStream, position: usize, level: Option<usize>) {
        let Uses { frame, outer_calls, inner, .. } = &mut self.uses;
        let mut is_placed = false;
        for (index, call) in outer_calls.iter_mut().rev().enumerate() {
            if position < call.known && level.is_some_and(|level| level < call.level) {
                let text = watch.to_string();
                if call.watches.iter().all(|known| known.to_string() != text) {
                    call.watches.push(watch.clone());
                }
                is_placed |= index == 0 && frame.is_in_call;
            }
        }
        if frame.is_in_call {
            inner.extend((!is_placed).then_some(watch));
        } else if position < frame.known.max(1) {
            frame.before.push(quote!(#watch.after(());));
        }
    }
}

fn watch(span: Span, reach: TokenStream, site: TokenStream) -> TokenStream {
    // A watch ends right after the call, in the function that has the name. `Reach::to` says why each kind of target
    // is still there.
    let started = quote_spanned!(span=> #reach.watch(#site));
    quote!((unsafe { #started }))
}
