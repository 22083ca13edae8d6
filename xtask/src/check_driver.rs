//! `cargo xtask check-driver`: holds our hand-written driver declarations against NVIDIA's headers.
//!
//! Each constant, struct and function that we declare becomes a C++ `static_assert`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::{FnArg, ForeignItem, Item, ItemForeignMod, ItemStruct, Macro, Signature, Type};
use xshell::{Shell, cmd};

const DECLARATIONS: [&str; 2] =
    ["host/src/platform/cuda/driver.rs", "host/src/platform/cuda/library.rs"];

/// `abi<T>::type` forgets what a call cannot tell apart: an enum from its integer, and `long` from
/// `long long`. It keeps width, sign, constness and what a pointer points to.
const PRELUDE: &str = r#"
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <cuda.h>
#include <cudaTypedefs.h>
template <size_t Bytes, bool Signed> struct integer;
template <class T, class = void> struct abi { using type = T; };
template <class T> struct abi<T, std::enable_if_t<std::is_integral_v<T> && !std::is_const_v<T>>> {
    using type = integer<sizeof(T), std::is_signed_v<T>>;
};
template <class T> struct abi<T, std::enable_if_t<std::is_enum_v<T> && !std::is_const_v<T>>>
    : abi<std::underlying_type_t<T>> {};
// We read a CUresult as an int.
template <> struct abi<CUresult> : abi<int> {};
template <class T> struct abi<const T> { using type = const typename abi<T>::type; };
template <class T> struct abi<T*> { using type = typename abi<T>::type*; };
template <class R, class... A> struct abi<R(A...)> {
    using type = typename abi<R>::type*(typename abi<A>::type*...);
};
template <class A, class B>
constexpr bool same = std::is_same_v<typename abi<A>::type, typename abi<B>::type>;
"#;

/// Mistakes that the check must catch, so that a pass means something.
const PLANTED: [&str; 8] = [
    "const CU_MEM_HANDLE_TYPE_FABRIC: c_uint = 4;",
    "type CUmemGenericAllocationHandle = u32;",
    "#[repr(C)] struct CUmemLocation { id: c_int, r#type: c_uint }",
    "#[repr(C)] struct CUmemFabricHandle { data: [u8; 128] }",
    "driver_functions! { fn cuMemUnmap(address: CUdeviceptr, bytes: c_uint); }",
    "driver_functions! { fn cuMemRelease(memory: *mut CUmemGenericAllocationHandle); }",
    "exported_functions! { fn cuInit(); }",
    // The signature of the symbol `cuCtxSynchronize_v2`.
    "exported_functions! { fn cuCtxSynchronize(context: CUcontext); }",
];

pub fn run(shell: &Shell, include: &Path) -> Result<()> {
    let include = std::path::absolute(include)?;
    let typedefs = shell.read_file(include.join("cudaTypedefs.h"))?;
    let mut declarations = Vec::new();
    for file in DECLARATIONS {
        declarations.extend(syn::parse_file(&shell.read_file(file)?)?.items);
    }
    let version = requested_version(&declarations)?;
    let translate = |items: &[Item]| {
        let mut checks = Checks { text: PRELUDE.into(), count: 0, typedefs: &typedefs, version };
        items.iter().try_for_each(|item| checks.item(item)).map(|()| checks)
    };

    let checks = translate(&declarations)?;
    if let Some(complaints) = compile(shell, &include, &checks.text)? {
        bail!("our declarations differ from cuda.h:\n{complaints}");
    }
    for mistake in PLANTED {
        let planted = translate(&syn::parse_file(mistake)?.items)?;
        let complaints = compile(shell, &include, &planted.text)?.unwrap_or_default();
        ensure!(complaints.contains("static assertion failed"), "the check misses {mistake}");
    }
    println!("{} assertions about the driver hold", checks.count);
    Ok(())
}

/// The compiler's complaints, if it has any.
fn compile(shell: &Shell, include: &Path, source: &str) -> Result<Option<String>> {
    let command = cmd!(shell, "c++ -std=c++17 -fsyntax-only -I {include} -x c++ -");
    let output = command.stdin(source).quiet().ignore_status().output()?;
    Ok((!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into_owned()))
}

fn requested_version(items: &[Item]) -> Result<u32> {
    let version = items.iter().find_map(|item| match item {
        Item::Const(constant) if constant.ident == "CUDA_VERSION" => Some(&constant.expr),
        _ => None,
    });
    Ok(text(version.context("CUDA_VERSION is not declared")?).parse()?)
}

struct Checks<'a> {
    text: String,
    count: usize,
    typedefs: &'a str,
    /// The CUDA version whose functions we ask the driver for.
    version: u32,
}

impl Checks<'_> {
    fn assert(&mut self, what: &str, condition: String) -> Result<()> {
        self.count += 1;
        Ok(writeln!(self.text, "static_assert({condition}, \"{what}\");")?)
    }

    fn item(&mut self, item: &Item) -> Result<()> {
        match item {
            Item::Const(constant) if constant.ident != "CUDA_VERSION" => {
                let (name, value) = (constant.ident.to_string(), text(&constant.expr));
                self.assert(&name, format!("{name} == {}", value.replace('_', "")))
            }
            Item::Type(alias) => match (alias.ident.to_string(), c_type(&alias.ty)?) {
                (name, ours) if ours == "void*" => {
                    self.assert(&name, format!("std::is_pointer_v<{name}>"))
                }
                (name, ours) => self.assert(&name, format!("same<{name}, {ours}>")),
            },
            Item::Struct(item) => self.structure(item),
            Item::Macro(call) if call.mac.path.is_ident("driver_functions") => {
                self.functions(&call.mac, Self::looked_up)
            }
            Item::Macro(call) if call.mac.path.is_ident("exported_functions") => {
                self.functions(&call.mac, Self::exported)
            }
            _ => Ok(()),
        }
    }

    /// Declares a C++ twin of the Rust struct, and compares it with NVIDIA's field by field.
    fn structure(&mut self, item: &ItemStruct) -> Result<()> {
        let name = item.ident.to_string();
        let repr = item.attrs.iter().find(|attribute| attribute.path().is_ident("repr"));
        let repr = repr.map(|attribute| text(&attribute.meta).replace(' ', "")).unwrap_or_default();
        let alignment = match repr.strip_prefix("repr(C").and_then(|rest| rest.strip_suffix(')')) {
            Some(rest) => rest.replace(",align", "alignas"),
            None => bail!("{name} is not repr(C)"),
        };
        let mut fields = Vec::new();
        writeln!(self.text, "struct {alignment} our_{name} {{")?;
        for field in &item.fields {
            let field_name = field.ident.as_ref().context("a tuple struct")?.unraw();
            let ours = c_type(&field.ty)?;
            writeln!(self.text, "    std::enable_if_t<true, {ours}> {field_name};")?;
            // Of padding, and of an array that stands for a union, only the offset and size matter.
            let opaque = field_name == "pad" || matches!(field.ty, Type::Array(_));
            fields.push((field_name, (!opaque).then_some(ours)));
        }
        self.text += "};\n";
        for measure in ["sizeof", "alignof"] {
            self.assert(&name, format!("{measure}({name}) == {measure}(our_{name})"))?;
        }
        for (field, ours) in fields {
            let what = format!("{name}.{field}");
            let offsets = format!("offsetof({name}, {field}) == offsetof(our_{name}, {field})");
            self.assert(&what, offsets)?;
            if let Some(ours) = ours {
                self.assert(&what, format!("same<decltype({name}::{field}), {ours}>"))?;
            }
        }
        Ok(())
    }

    /// Compares each function with the revision of it that we get, which need not be cuda.h's.
    fn functions(&mut self, list: &Macro, revision: fn(&Self, &str) -> Option<u32>) -> Result<()> {
        let functions = &list.tokens;
        let block: ItemForeignMod = syn::parse_quote!(extern "C" { #functions });
        for item in &block.items {
            let ForeignItem::Fn(function) = item else { bail!("cannot check {}", text(item)) };
            let (name, ours) = (function.sig.ident.to_string(), c_signature(&function.sig)?);
            let revision = revision(self, &name)
                .with_context(|| format!("CUDA {} has no {name}", self.version))?;
            let theirs = format!("std::remove_pointer_t<PFN_{name}_v{revision}>");
            self.assert(&name, format!("same<{theirs}, {ours}>"))?;
        }
        Ok(())
    }

    /// The revision of a function that `cuGetProcAddress` returns.
    fn looked_up(&self, function: &str) -> Option<u32> {
        self.revisions(function).into_iter().filter(|&revision| revision <= self.version).max()
    }

    /// The revision of a function that its symbol without a suffix has.
    fn exported(&self, function: &str) -> Option<u32> {
        self.revisions(function).into_iter().min()
    }

    fn revisions(&self, function: &str) -> Vec<u32> {
        let prefix = format!("*PFN_{function}_v");
        let declared = self.typedefs.split(&prefix).skip(1);
        declared.filter_map(|rest| rest.split(')').next()?.parse().ok()).collect()
    }
}

fn c_signature(signature: &Signature) -> Result<String> {
    let arguments = signature.inputs.iter().map(|argument| match argument {
        FnArg::Typed(argument) => c_type(&argument.ty),
        FnArg::Receiver(_) => bail!("{} takes self", signature.ident),
    });
    // The declarations leave the result out, which is always a `CUresult`.
    Ok(format!("int({})", arguments.collect::<Result<Vec<_>>>()?.join(", ")))
}

fn c_type(rust: &Type) -> Result<String> {
    Ok(match rust {
        Type::Ptr(pointer) if pointer.const_token.is_some() => c_type(&pointer.elem)? + " const*",
        Type::Ptr(pointer) => c_type(&pointer.elem)? + "*",
        Type::Array(array) => format!("{}[{}]", c_type(&array.elem)?, text(&array.len)),
        _ => match text(rust).as_str() {
            "c_char" => "char",
            "c_int" | "i32" => "int",
            "c_uint" | "u32" => "unsigned",
            "c_void" => "void",
            "f32" => "float",
            "u8" => "uint8_t",
            "u16" => "uint16_t",
            "u64" => "uint64_t",
            "usize" => "size_t",
            name if name.starts_with("CU") => name,
            other => bail!("no C type is known for {other}"),
        }
        .into(),
    })
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}
