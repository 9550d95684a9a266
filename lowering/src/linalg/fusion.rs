//! Chooses which tensors go to memory, and which kernel computes each.
//!
//! It goes through the graph once, backwards. By the time it comes to a tensor, it knows each kernel that reads it, and at
//! which indices. The tensor is computed inside those kernels if that repeats little work and suits their forms. Else it
//! is stored: by the first of them if that has all of it at hand, and otherwise by a kernel of its own.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::facts::{self, Facts, Work};
use super::graph::Graph;
use super::terms::{Kind, NodeId, Term, Terms};

/// These bound the size of a kernel, and with that the time to compile one.
const MOST_OPS: usize = 256;
const MOST_EPILOGUE_OPS: usize = 64;
const MOST_MEMBERS: usize = 512;
const MOST_INPUTS: usize = 24;
/// Up to this length of its sum, storing a product costs more than smaller tiles do.
const SHORT_PRODUCT: f64 = 512.0;
/// The widest tile of a product.
pub(super) const WIDEST: i64 = 256;

#[derive(Clone, PartialEq)]
pub(super) enum Form {
    /// It has no fold.
    Map,
    /// It needs a thread for each element.
    Threads,
    /// Its folds depend on these variables only, so a block takes whole rows.
    Rows(Vec<Term>),
    /// Each operand of its products has one of `sides` to itself. One operand may be a softmax of another product.
    Product { sides: [Vec<Term>; 2], count: usize, softmax: Option<usize> },
}

/// Where in a kernel a tensor is read.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Place {
    Top,
    Reduced,
    Operand(usize),
    /// An operand of the product inside a softmax.
    InnerOperand,
}

pub(super) struct Group {
    pub vars: Vec<Term>,
    pub form: Form,
    /// The tensors that it stores, each with its indices.
    pub outputs: Vec<(NodeId, Vec<Term>)>,
    pub members: BTreeSet<NodeId>,
    /// Why its first output is not part of another kernel.
    pub reason: Option<&'static str>,
    ops: usize,
    inputs: usize,
    seen: HashSet<(Term, Place)>,
}

#[derive(Clone, Copy)]
struct Use {
    group: usize,
    read: Term,
    place: Place,
}

struct Planner<'a, 'c> {
    graph: &'a Graph<'c>,
    terms: &'a Terms<'c>,
    facts: Vec<Facts>,
    uses: Vec<Vec<Use>>,
    /// The last to run comes first.
    groups: Vec<Group>,
}

/// The kernels, in the order in which they run. `results` must be in memory afterwards.
pub(super) fn plan(graph: &Graph<'_>, results: &HashSet<NodeId>, has_dots: bool) -> Vec<Group> {
    let facts = facts::of_all(graph, results, has_dots);
    let mut planner =
        Planner { graph, terms: &graph.terms, uses: vec![Vec::new(); facts.len()], facts, groups: Vec::new() };
    for node in (0..graph.nodes.len()).rev().filter(|&node| graph.is_formula(node)) {
        planner.decide(node, results.contains(&node));
    }
    planner.groups.reverse();
    planner.groups
}

type Verdict<T> = Result<T, &'static str>;

impl Planner<'_, '_> {
    fn decide(&mut self, node: NodeId, is_result: bool) {
        let mut uses: BTreeMap<usize, Vec<Use>> = BTreeMap::new();
        std::mem::take(&mut self.uses[node]).into_iter().for_each(|it| uses.entry(it.group).or_default().push(it));
        let facts = self.facts[node];
        let forms: Vec<Verdict<Form>> = uses.values().map(|uses| self.admit_all(node, uses)).collect();
        let mut reason = forms.iter().find_map(|form| form.as_ref().err().copied());
        if !is_result {
            if uses.len() > 1 && !facts.is_free() && !facts.is_cheap() && !facts.is_worth_repeating {
                reason = reason.or(Some("several kernels read it"));
            }
            if reason.is_none() {
                return uses
                    .values()
                    .zip(forms.into_iter().flatten())
                    .for_each(|(uses, form)| self.inline(node, uses, form));
            }
        }
        if let Some((uses, Ok(form))) = uses.values().next_back().zip(forms.last())
            && let Some((indices, form)) = uses.iter().find_map(|&it| self.can_store(node, it, form))
        {
            self.groups[uses[0].group].outputs.push((node, indices));
            return self.inline(node, uses, form);
        }
        let axes = self.terms.axes(&self.graph.shape(node));
        let read = self.graph.read(node, &axes);
        let top = |group: usize| Use { group, read, place: Place::Top };
        // The results of one op share its work.
        let is_sibling = |&last: &usize| {
            let (first, own) = &self.groups[last].outputs[0];
            !uses.contains_key(&last)
                && self.graph.nodes[*first].op == self.graph.nodes[node].op
                && *own == axes
                && is_result
        };
        let last = self.groups.len().checked_sub(1).filter(is_sibling);
        let (group, form) =
            last.and_then(|last| Some((last, self.admit_all(node, &[top(last)]).ok()?))).unwrap_or_else(|| {
                let vars = axes.iter().copied().filter(|&axis| self.terms.fixed(axis).is_none()).collect();
                let (outputs, members, seen) = Default::default();
                self.groups.push(Group { vars, form: Form::Map, outputs, members, reason, ops: 0, inputs: 0, seen });
                let group = self.groups.len() - 1;
                (group, self.admit(node, top(group), Form::Map).unwrap_or(Form::Threads))
            });
        self.groups[group].outputs.push((node, axes));
        self.inline(node, &[top(group)], form);
    }

    /// The form of a kernel once it computes `node` for all these uses.
    fn admit_all(&self, node: NodeId, uses: &[Use]) -> Verdict<Form> {
        let (group, facts) = (&self.groups[uses[0].group], self.facts[node]);
        let places = uses.iter().map(|it| it.read).collect::<HashSet<_>>().len();
        let is_full = group.members.len() >= MOST_MEMBERS
            || !facts.is_free()
                && (group.ops + places * facts.ops > MOST_OPS
                    || group.inputs + places * (facts.reads.max(1) - 1) > MOST_INPUTS);
        match () {
            () if uses.iter().any(|it| matches!(*self.terms.kind(it.read), Kind::Whole(_))) => {
                Err("a body needs all of it in memory")
            }
            () if facts.work == Work::Opaque => Err("its body has loops or checks"),
            () if is_full && facts.reads > 0 => Err("the kernel that reads it is large enough"),
            () if places > if facts.is_cheap() { 16 } else { 4 } && !facts.is_free() => {
                Err("it is read at too many places")
            }
            () => uses.iter().try_fold(group.form.clone(), |form, &it| self.admit(node, it, form)),
        }
    }

    fn admit(&self, node: NodeId, Use { group, read, place }: Use, mut form: Form) -> Verdict<Form> {
        let (terms, group, facts) = (self.terms, &self.groups[group], self.facts[node]);
        if facts.needs_threads {
            form =
                matches!(form, Form::Map | Form::Threads).then_some(Form::Threads).ok_or("tiles cannot compute it")?;
        }
        if facts.work == Work::Elementwise {
            return self.admit_elementwise(facts, read, place, form);
        }
        let (vars, size) = (terms.vars(read).to_vec(), terms.product(&self.graph.shape(node)));
        if matches!(*terms.kind(read), Kind::Read { guard: Some(_), .. }) {
            return Err("it is read through padding");
        } else if terms.range(terms.sub(size, terms.count(&vars)))[0] < 0.0 {
            return Err("its elements would be computed more than once");
        }
        let is_exact = place == Place::Top && vars == terms.vars_of(&group.vars);
        let sides =
            || terms.folds(&[self.graph.expand(read)]).first().and_then(|fold| terms.operands(fold)).map(|it| it.1);
        let refusal = "the kernel that reads it has other loops";
        match (facts.work, form) {
            (Work::Serial | Work::Opaque | Work::Reduction { is_short: true }, Form::Map | Form::Threads)
                if is_exact =>
            {
                Ok(Form::Threads)
            }
            (Work::Reduction { .. }, Form::Map) if is_exact || self.suits_rows(group, &vars) => Ok(Form::Rows(vars)),
            (Work::Reduction { .. }, Form::Rows(rows)) if rows == vars => Ok(Form::Rows(rows)),
            (Work::Product, Form::Map) if is_exact && group.ops <= MOST_EPILOGUE_OPS => {
                Ok(Form::Product { sides: sides().ok_or(refusal)?, count: 1, softmax: None })
            }
            (Work::Product, Form::Product { sides: own, count: 1, softmax: None })
                if is_exact && sides().as_ref() == Some(&own) =>
            {
                let folds = terms.folds(&[self.graph.expand(read)]);
                folds
                    .iter()
                    .all(|fold| terms.estimate(terms.count(&fold.vars)) <= SHORT_PRODUCT)
                    .then_some(Form::Product { sides: own, count: 2, softmax: None })
                    .ok_or("beside another product it would have smaller tiles")
            }
            (work, Form::Product { sides: own, count, softmax: Some(side) }) if place == Place::Operand(side) => {
                let rows: Vec<Term> =
                    terms.vars_of(&group.vars).into_iter().filter(|it| !own[1 - side].contains(it)).collect();
                let keys: Vec<Term> = vars.iter().copied().filter(|var| !rows.contains(var)).collect();
                let fits = match work {
                    Work::Product => {
                        let has_sides = sides().is_some_and(|[first, second]| {
                            let is_split = |queries: &[Term], others: &[Term]| {
                                keys.len() == 1
                                    && others.contains(&keys[0])
                                    && own[side].iter().all(|it| queries.contains(it))
                            };
                            is_split(&first, &second) || is_split(&second, &first)
                        });
                        has_sides
                            && terms.folds(&[self.graph.expand(read)]).iter().all(|it| self.is_narrow(&it.vars, read))
                    }
                    _ => vars == rows,
                };
                fits.then_some(Form::Product { sides: own, count, softmax: Some(side) }).ok_or(refusal)
            }
            _ => Err(refusal),
        }
    }

    /// Whether one tile of a product can span these variables, for elements such as `read`.
    fn is_narrow(&self, vars: &[Term], read: Term) -> bool {
        let most = if self.terms.ty(read).width() > Some(32) { 0 } else { WIDEST / 2 };
        self.terms.fixed(self.terms.count(vars)).is_some_and(|count| count <= most)
    }

    fn admit_elementwise(&self, facts: Facts, read: Term, place: Place, form: Form) -> Verdict<Form> {
        let refusal = "a product would compute it again for each tile";
        match (place, form) {
            (_, form) if facts.is_free() || facts.sources == 0 => Ok(form),
            (Place::InnerOperand, form) => facts.is_cheap().then_some(form).ok_or(refusal),
            (Place::Operand(side), Form::Product { sides, count, softmax }) => {
                let is_narrow = self.is_narrow(&sides[1 - side], read);
                let softmax = softmax.or((facts.follows_softmax && is_narrow && count == 1).then_some(side));
                let fits = softmax == Some(side) || is_narrow && !facts.follows_fold() && facts.weight <= 32;
                fits.then_some(Form::Product { sides, count, softmax }).ok_or(refusal)
            }
            (_, form) => Ok(form),
        }
    }

    /// Whether blocks that each take whole rows leave the GPU enough to do at once.
    fn suits_rows(&self, group: &Group, rows: &[Term]) -> bool {
        let columns: Vec<Term> = group.vars.iter().copied().filter(|var| !rows.contains(var)).collect();
        let together = if group.vars.last().is_some_and(|last| rows.contains(last)) { 32.0 } else { 1.0 };
        let [count, length] = [rows, &columns].map(|vars| self.terms.count(vars));
        let is_unbounded = rows.is_empty() && self.terms.fixed(length).is_none();
        !is_unbounded
            && (self.terms.estimate(length) * together <= 32768.0 || self.terms.estimate(count) >= 64.0 * together)
    }

    /// The indices at which a kernel can store all of `node` as it goes, and its form then.
    fn can_store(&self, node: NodeId, Use { group, read, place }: Use, form: &Form) -> Option<(Vec<Term>, Form)> {
        let (terms, group, kind) = (self.terms, &self.groups[group], self.terms.kind(read));
        let Kind::Read { indices, guard: None, .. } = &*kind else { return None };
        let (vars, used): (_, Vec<Term>) =
            (terms.vars(read), indices.iter().copied().filter(|&it| it != terms.int(0)).collect());
        let is_whole = used.len() == vars.len()
            && used.iter().all(|var| group.vars.contains(var) && vars.contains(var))
            && terms.extents(indices) == self.graph.shape(node);
        let form = match form {
            _ if !is_whole || group.outputs.len() >= 8 => return None,
            Form::Rows(rows) if **rows == *vars => form.clone(),
            _ if place != Place::Top => return None,
            _ if vars.len() == group.vars.len() => form.clone(),
            Form::Map if self.facts[node].follows_reduction && self.suits_rows(group, &vars) => {
                Form::Rows(vars.to_vec())
            }
            _ => return None,
        };
        Some((indices.clone(), form))
    }

    /// Has a kernel compute `node`, and notes what it reads for that.
    fn inline(&mut self, node: NodeId, uses: &[Use], form: Form) {
        let (terms, facts, at) = (self.terms, self.facts[node], uses[0].group);
        let group = &mut self.groups[at];
        group.form = form;
        group.members.insert(node);
        group.ops += facts.ops * uses.len();
        group.inputs = group.inputs.saturating_sub(if facts.sources > 0 { uses.len() } else { 0 });
        let mut open: Vec<(Term, Place)> = uses.iter().map(|it| (self.graph.expand(it.read), it.place)).collect();
        while let Some((term, place)) = open.pop() {
            if !terms.reads(term) || !group.seen.insert((term, place)) {
                continue;
            }
            let kind = terms.kind(term);
            if let Kind::Read { node, .. } | Kind::Whole(node) = *kind {
                self.uses[node].push(Use { group: at, read: term, place });
                group.inputs += usize::from(self.facts[node].sources > 0);
            }
            let Kind::Fold(fold) = &*kind else {
                open.extend(kind.children().into_iter().map(|child| (child, place)));
                continue;
            };
            open.extend(fold.starts.iter().map(|&start| (start, place)));
            match (terms.factors(fold).filter(|_| facts.work == Work::Product), place) {
                (Some(factors), Place::Top) => open.extend(factors.into_iter().zip([0, 1].map(Place::Operand))),
                (Some(factors), _) => open.extend(factors.map(|factor| (factor, Place::InnerOperand))),
                (None, Place::Top) => open.extend(fold.steps.iter().map(|&step| (step, Place::Reduced))),
                (None, _) => open.extend(fold.steps.iter().map(|&step| (step, place))),
            }
        }
    }
}

impl Group {
    /// For each output of attention, the axis along which its tiles are best stored.
    pub fn contiguous_axes(&self) -> Vec<(NodeId, usize)> {
        let Form::Product { sides, softmax: Some(side), .. } = &self.form else { return Vec::new() };
        let axis = |(node, indices): &(NodeId, Vec<Term>)| {
            Some((*node, indices.iter().rposition(|it| sides[1 - side].contains(it))?))
        };
        self.outputs.iter().filter_map(axis).collect()
    }

    /// For each output, its place in memory and its value, with all else that is `stored` read from memory.
    pub fn stores(&self, graph: &Graph<'_>, stored: &HashSet<NodeId>) -> Vec<[Term; 2]> {
        let is_loaded = |node: NodeId| {
            !graph.is_formula(node) || stored.contains(&node) && self.outputs.iter().all(|&(own, _)| own != node)
        };
        let mut done = HashMap::new();
        let store = |(node, indices): &(NodeId, Vec<Term>)| {
            [graph.load(*node, indices, None), fuse(graph, graph.read(*node, indices), &is_loaded, &mut done)]
        };
        self.outputs.iter().map(store).collect()
    }
}

fn fuse(graph: &Graph<'_>, term: Term, is_loaded: &dyn Fn(NodeId) -> bool, done: &mut HashMap<Term, Term>) -> Term {
    if let Some(&known) = done.get(&term) {
        return known;
    }
    let terms = &graph.terms;
    let new = match *terms.kind(term) {
        Kind::Read { node, .. } if !is_loaded(node) => fuse(graph, graph.expand(term), is_loaded, done),
        Kind::Read { node, .. } => {
            match &*terms.kind(terms.rebuild(term, &mut |child| fuse(graph, child, is_loaded, done))) {
                Kind::Read { indices, guard, .. } => graph.load(node, indices, *guard),
                _ => term,
            }
        }
        _ => terms.rebuild(term, &mut |child| fuse(graph, child, is_loaded, done)),
    };
    done.insert(term, new);
    new
}
